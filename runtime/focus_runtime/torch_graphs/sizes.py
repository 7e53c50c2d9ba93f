"""Arithmetic on shapes, in Python ints and lists of them, which `torch.compile` follows."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def as_tensor(size: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Filled on the device: a copy from the host cannot be part of a CUDA graph."""
    if isinstance(size, list):
        return torch.stack([as_tensor(each, dtype, device) for each in size])
    return torch.full((), size, dtype=dtype, device=device)


def _listed(size: Any) -> list[Any]:
    return size if isinstance(size, list) else [size]


def _elementwise(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(a: Any, b: Any) -> Any:
        left, right = _listed(a), _listed(b)
        pairs = range(max(len(left), len(right)))
        results = [function(left[n % len(left)], right[n % len(right)]) for n in pairs]
        return results if isinstance(a, list) or isinstance(b, list) else results[0]

    return apply


def _gather(sizes: list[Any], places: Any, axis: int = 0) -> Any:
    return [sizes[n] for n in places] if isinstance(places, list) else sizes[places]


def _slice(sizes: list[Any], starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    return sizes[starts[0] : ends[0] : steps[0] if steps else 1]


def shape(x: Tensor, start: int = 0, end: int | None = None) -> list[int]:
    return list(x.shape[start:end])


SIZE_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": _elementwise(operator.add),
    "Cast": lambda size, to: size,
    "Concat": lambda *parts, axis: [size for part in parts for size in part],
    "Div": _elementwise(operator.floordiv),
    "Gather": _gather,
    "Mul": _elementwise(operator.mul),
    "Reshape": lambda size, to, allowzero=0: _listed(size) if to else _listed(size)[0],
    "Slice": _slice,
    "Squeeze": lambda sizes, axes=None: sizes[0],
    "Sub": _elementwise(operator.sub),
    "Unsqueeze": lambda size, axes: [size],
}
