"""ONNX operators as torch calls. Inputs are positional, and attributes are keywords."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Sizes = list[int]

TYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    16: torch.bfloat16,
}
# The inputs that these operators take as Python numbers, so that nothing waits for the device.
NUMBERS = {
    **dict.fromkeys(("Expand", "Pow", "Reshape", "Split", "Squeeze", "Tile", "Unsqueeze"), (1,)),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceSum"), (1,)),
    "Pad": (1, 2),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4),
}


def attention(query: Tensor, transposed_keys: Tensor, values: Tensor, mask: Any) -> Tensor:
    return functional.scaled_dot_product_attention(query, transposed_keys.mT, values, mask, scale=1)


def _arg_max(x: Tensor, axis: int = 0, keepdims: int = 1) -> Tensor:
    return x.argmax(axis, bool(keepdims))


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Any = 1,
    pads: Any = (0, 0, 0, 0),
    dilations: Any = 1,
    group: int = 1,
    kernel_shape: Any = None,
) -> Tensor:
    if pads[:2] != pads[2:]:
        x, pads = functional.pad(x, (pads[1], pads[3], pads[0], pads[2])), (0, 0)
    return functional.conv2d(x, weight, bias, strides, pads[:2], dilations, group)


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """A scale for the whole of `x`, or one for each index of an axis."""
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.ndim else values


def _dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1, block_size: int = 0
) -> Tensor:
    if block_size:  # these are symmetric
        blocks = x.unflatten(axis, (-1, block_size)).to(scale.dtype)
        return torch.mul(blocks, scale.unsqueeze(axis + 1)).flatten(axis, axis + 1)
    levels = x.to(scale.dtype) if zero is None else x.to(scale.dtype) - _along(zero, x, axis)
    return levels * _along(scale, x, axis)


def _quantize(x: Tensor, scale: Tensor, zero: Tensor, axis: int = 1) -> Tensor:
    levels = (x.float() / _along(scale, x, axis)).round() + _along(zero, x, axis)
    return levels.clamp(torch.iinfo(zero.dtype).min, torch.iinfo(zero.dtype).max).to(zero.dtype)


def unpack_int4(pairs: Tensor, shape: Sizes) -> Tensor:
    """`pairs` is int8, with the earlier value in the low half."""
    return torch.stack([pairs << 4 >> 4, pairs >> 4], -1).reshape(shape)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(reduce(operator.mul, x.shape[:axis], 1), -1)


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    taken = x[(slice(None),) * (axis % x.ndim) + (indices.reshape(-1),)]  # never a lone index
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis % x.ndim + 1 :]))


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * ((a.mT if transA else a) @ (b.mT if transB else b))
    return product if c is None else product + beta * c


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _pad(x: Tensor, pads: Sizes, value: float | None = None) -> Tensor:
    last_first = [pads[axis + end] for axis in reversed(range(x.ndim)) for end in (0, x.ndim)]
    return functional.pad(x, last_first, value=value)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduced(x: Tensor, axes: Sizes | None = None, keepdims: int = 1) -> Tensor:
        return function(x, axes or list(range(x.ndim)), bool(keepdims)).to(x.dtype)

    return reduced


def _reshape(x: Tensor, shape: Sizes, allowzero: int = 0) -> Tensor:
    return x.reshape(
        [x.shape[n] if size == 0 and not allowzero else size for n, size in enumerate(shape)]
    )


def _slice(
    x: Tensor, starts: Sizes, ends: Sizes, axes: Sizes | None = None, steps: Sizes | None = None
) -> Tensor:
    for n, axis in enumerate(axes or range(len(starts))):
        x = x[
            (slice(None),) * (axis % x.ndim)
            + (slice(starts[n], ends[n], steps[n] if steps else 1),)
        ]
    return x


def _split(x: Tensor, sizes: Sizes | None = None, axis: int = 0, num_outputs: int = 0) -> Any:
    return x.split(sizes, axis) if sizes else x.chunk(num_outputs, axis)


def _unsqueeze(x: Tensor, axes: Sizes) -> Tensor:
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "ArgMax": _arg_max,
    "Cast": lambda x, to: x.to(TYPES[to]),
    "CastLike": lambda x, like: x.to(like.dtype),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "DequantizeLinear": _dequantize,
    "Div": _divide,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Flatten": _flatten,
    "Floor": torch.floor,
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices.long()),
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "Gemm": _gemm,
    "Greater": torch.gt,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: functional.group_norm(
        x, x.shape[1], scale, bias, epsilon
    ),
    "LayerNormalization": _layer_norm,
    "Less": torch.lt,
    "Log": torch.log,
    "MatMul": torch.matmul,
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Mod": lambda a, b, fmod=0: a.fmod(b) if fmod else a.remainder(b),
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Pad": _pad,
    "Pow": lambda x, power: x ** (power[0] if isinstance(power, list) else power),
    "QuantizeLinear": _quantize,
    "Range": torch.arange,
    "Reciprocal": torch.reciprocal,
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "ScatterElements": lambda x, indices, new, axis=0: x.scatter(axis, indices.long(), new),
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Split": _split,
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze(axes) if axes else x.squeeze(),
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
    "Where": torch.where,
    "Xor": torch.logical_xor,
}
# Attributes that the functions above support at ONNX's default value alone.
ONLY_DEFAULT = {
    "auto_pad": "NOTSET",
    "mode": "constant",
    "noop_with_empty_axes": 0,
    "reduction": "none",
    "saturate": 1,
    "select_last_index": 0,
    "stash_type": 1,
}
