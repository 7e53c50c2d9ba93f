"""Bring a selection into the graph, and settle which tokens are kept.

slots, invert  ->  keep: those tokens or all the others, with CLS, and a token in every window
"""

import numpy as np
import onnx_ir as ir

from focus_passes.editing import BOOL, INT32, Ops, add_input, add_output, dims, finish, named
from focus_passes.windows import Windows


def add_selection_input(model: ir.Model, *, has_cls: bool, windows: Windows | None = None) -> None:
    """Adds the inputs `slots` and `invert`, and the output `keep`. Requires `tap_features`.

    `slots` is int32 `[tiles, kept]`: tokens in any order, or -1 for none. With `windows`, one that
    would be empty gets its most important token back, which requires `tap_importance`.
    """
    graph, op = model.graph, Ops(model.graph)
    features = named("add_selection_input", graph.outputs, "features")
    tiles, tokens, _ = dims(features)
    slots = add_input(graph, "slots", INT32, [tiles, "kept"])
    invert = add_input(graph, "invert", BOOL, [1])

    zero, one = np.int32(0), np.int32(1)
    blank = op.Expand(zero, op.Add(op.Shape(features, end=2), [0, 1]))  # column 0 takes the -1s
    marked = op.ScatterElements(blank, op.Add(slots, one), op.Expand(one, op.Shape(slots)), axis=1)
    selected = op.Greater(op.Slice(marked, [1], [np.iinfo(np.int32).max], [1]), zero)
    keep = op.Xor(selected, invert)
    if has_cls:
        keep = op.Or(keep, np.arange(tokens) == 0)
    if windows:
        importance = named("add_selection_input", graph.outputs, "importance")
        empty = op.Equal(op.ReduceMax(windows.split_row(op.Cast(keep, to=INT32), zero), [1]), zero)
        best = op.Cast(op.ArgMax(windows.split_row(importance, -1.0), axis=1), to=INT32)
        returned = op.And(empty, op.Equal(best, np.arange(windows.size, dtype=np.int32)))
        keep = op.Or(keep, windows.join_row(returned))
    add_output(graph, keep, "keep", BOOL, [tiles, tokens])
    finish(model)
