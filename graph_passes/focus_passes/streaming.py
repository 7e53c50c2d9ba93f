"""Weights that are read, converted and written a block at a time, so that size is no limit."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir


class Streamed(ir.LazyTensor):
    """`read` yields consecutive blocks of rows in type `stored`, which holds them exactly."""

    def __init__(
        self,
        read: Callable[[], Iterator[np.ndarray]],
        shape: Sequence[int],
        *,
        stored: ir.DataType,
        dtype: ir.DataType,
    ) -> None:
        super().__init__(
            lambda: ir.tensor(np.concatenate([*self.blocks()])), dtype, ir.Shape(shape)
        )
        self.read, self.stored = read, stored

    def blocks(self) -> Iterator[np.ndarray]:
        return (block.astype(self.dtype.numpy(), copy=False) for block in self.read())

    def tofile(self, file: Any) -> None:
        for block in self.blocks():
            ir.Tensor(np.ascontiguousarray(block), self.dtype).tofile(file)


def cast_lazily(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.LazyTensor:
    """The conversion happens when the tensor is written."""
    shape = tensor.shape.numpy()
    if isinstance(tensor, Streamed):
        return Streamed(tensor.read, shape, stored=tensor.stored, dtype=dtype)
    return ir.LazyTensor(
        lambda: ir.tensor(tensor.numpy().astype(dtype.numpy())), dtype, ir.Shape(shape)
    )


def largest(tensor: ir.TensorProtocol) -> float:
    blocks = tensor.blocks() if isinstance(tensor, Streamed) else [tensor.numpy()]
    return max(float(np.abs(block).max()) for block in blocks)
