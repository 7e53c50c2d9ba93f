"""Attention within square windows, for a whole image whose patches are in row order.

Attention(q, k, v)  ->  join(Attention(split(q), split(k), split(v), padding))

The windows become the batch, so time and memory are linear in the tokens.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from focus_passes.editing import (
    HIDDEN,
    INT32,
    Ops,
    add_input,
    dims,
    finish,
    named,
    operand,
    replace_uses,
)
from focus_passes.layers import KEY, QUERY, VALUE, Layer


class Windows:
    """Requires the input `grid`, the rows and columns of patches. Adds the input `windows`.

    That is 0, 1, ... for each window. It gives their number as a shape, since TensorRT would have
    to wait for one that was computed from `grid`.
    """

    def __init__(self, graph: ir.Graph, side: int) -> None:
        self._op = op = Ops(graph)
        self.size = side * side
        grid = named("attend_in_windows", graph.inputs, "grid")
        numbers = op.Unsqueeze(add_input(graph, "windows", INT32, ["windows"]), [1])
        rows, columns, step = op.Gather(grid, [0]), op.Gather(grid, [1]), np.int32(side)
        across = op.Div(op.Add(columns, step - np.int32(1)), step)

        def divide(value: ir.Value, by: ir.Value | np.int32) -> tuple[ir.Value, ir.Value]:
            whole = op.Div(value, by)
            return whole, op.Sub(value, op.Mul(whole, by))

        offsets = np.divmod(np.arange(self.size, dtype=np.int32), step)
        row, column = (
            op.Add(op.Mul(corner, step), offset)
            for corner, offset in zip(divide(numbers, across), offsets, strict=True)
        )
        self.present = op.And(op.Less(row, rows), op.Less(column, columns))  # [windows, size]
        self._members = op.Where(self.present, op.Add(op.Mul(row, columns), column), np.int32(0))

        tokens = op.Squeeze(op.Shape(graph.inputs[0], start=1, end=2), [0])
        tokens = op.Range(np.int32(0), op.Cast(tokens, to=INT32), np.int32(1))
        (down, y), (right, x) = (divide(place, step) for place in divide(tokens, columns))
        window = op.Add(op.Mul(down, across), right)
        self._places = op.Add(op.Mul(window, np.int32(self.size)), op.Add(op.Mul(y, step), x))

    def split(self, heads: ir.Value) -> ir.Value:
        """`[1, heads, tokens, width]` -> `[windows, heads, size, width]`"""
        op = self._op
        gathered = op.Gather(op.Squeeze(heads, [0]), self._members, axis=1)
        return op.Transpose(gathered, perm=[1, 0, 2, 3])

    def join(self, windows: ir.Value, heads: int, width: int) -> ir.Value:
        """The inverse of `split`."""
        op = self._op
        flat = op.Reshape(op.Transpose(windows, perm=[1, 0, 2, 3]), [1, heads, -1, width])
        return op.Gather(flat, self._places, axis=2)

    def split_row(self, row: ir.Value, padding: float | np.int32) -> ir.Value:
        """`[1, tokens]` -> `[windows, size]`"""
        op = self._op
        return op.Where(self.present, op.Gather(op.Squeeze(row, [0]), self._members), padding)

    def join_row(self, windows: ir.Value) -> ir.Value:
        op = self._op
        return op.Gather(op.Reshape(windows, [1, -1]), self._places, axis=1)


def attend_in_windows(model: ir.Model, layers: Sequence[Layer], side: int) -> Windows:
    """Requires one tile, layers with no mask, and a first input that is `[1, tokens, ...]`."""
    op, windows = Ops(model.graph), Windows(model.graph, side)
    padding = op.Unsqueeze(op.Where(windows.present, 0.0, HIDDEN), [1, 2])
    for layer in layers:
        attention, result = layer.attention, layer.attention.outputs[0]
        _, heads, _, width = dims(result)
        for index in (QUERY, KEY, VALUE):
            attention.replace_input_with(index, windows.split(operand(attention, index)))
        layer.set_mask(padding)
        result.shape = None
        replace_uses(result, partial(windows.join, heads=heads, width=width))
        layer.windows = windows
    finish(model)
    return windows
