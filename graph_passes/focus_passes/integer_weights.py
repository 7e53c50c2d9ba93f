"""Store a decoder's matrices in 8 or 4 bits, rounded to the nearest level. Activations stay floats.

MatMul(x, Transpose(W))  ->  MatMul(x, DequantizeLinear(levels, scales))
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from focus_passes.editing import Ops, dims, finish, operand, replace
from focus_passes.streaming import Streamed

OPSET, IR_VERSION = 21, 10  # the first with blocks, and with 4 bits
BLOCK = 64  # inputs that share a 4-bit scale: the fewest that TensorRT takes
TYPES = {4: ir.DataType.INT4, 8: ir.DataType.INT8}


def _blocks(rows: np.ndarray, bits: int) -> np.ndarray:
    size = math.gcd(rows.shape[1], BLOCK) if bits == 4 else rows.shape[1]
    return rows.astype(np.float32).reshape(len(rows), -1, size)


def _scales(blocks: np.ndarray, bits: int) -> np.ndarray:
    """They are bf16's numbers, so that the weights are the same in every precision."""
    scales = np.maximum(np.abs(blocks).max(axis=2, keepdims=True) / (2 ** (bits - 1) - 0.5), 1e-7)
    return np.asarray(scales.astype(ir.DataType.BFLOAT16.numpy()), np.float32)


def _levels(blocks: np.ndarray, bits: int) -> np.ndarray:
    half = 2 ** (bits - 1)
    return np.asarray(np.rint(blocks / _scales(blocks, bits)).clip(-half, half - 1), np.int8)


def rounded_weights(rows: np.ndarray, bits: int) -> np.ndarray:
    """What the graph computes with, for `[outputs, inputs]`."""
    blocks = _blocks(rows, bits)
    return np.reshape(_levels(blocks, bits) * _scales(blocks, bits), rows.shape)


def integer_weights(model: ir.Model, bits: int) -> int:
    """Applies to the streamed matrices, after `set_precision`. Returns how many there are."""
    graph, op, count = model.graph, Ops(model.graph), 0
    for node in list(graph):
        weight = operand(node, 0).const_value if node.op_type == "Transpose" else None
        if not isinstance(weight, Streamed):
            continue
        inputs, outputs = dims(node.outputs[0])
        blocks = _blocks(np.zeros((1, inputs)), bits).shape[1]
        levels = _lazy(weight, bits, _levels, TYPES[bits], [inputs, outputs])
        scales = _lazy(weight, bits, _scales, weight.dtype, [blocks, outputs][bits == 8 :])
        values = [ir.val(f"{node.name}.{n}", const_value=x) for n, x in enumerate((levels, scales))]
        for value in values:
            graph.register_initializer(value)
        layout = {"axis": 0, "block_size": inputs // blocks} if bits == 4 else {"axis": 1}
        replace(graph, node.outputs[0], op.DequantizeLinear(*values, **layout))
        count += 1
    model.opset_imports[""], model.ir_version = OPSET, IR_VERSION
    finish(model)
    return count


def _lazy(
    weight: Streamed,
    bits: int,
    part: Callable[[np.ndarray, int], np.ndarray],
    dtype: ir.DataType,
    shape: list[int],
) -> ir.LazyTensor:
    """Computed when it is written, and transposed, as runtimes fuse only that layout."""

    def compute() -> ir.TensorProtocol:
        pieces = [part(_blocks(rows, bits), bits).reshape(len(rows), -1) for rows in weight.read()]
        whole = np.ascontiguousarray(np.concatenate(pieces).T).reshape(shape)
        return ir.Tensor(whole.astype(dtype.numpy(), copy=False), dtype)

    return ir.LazyTensor(compute, dtype, ir.Shape(shape))
