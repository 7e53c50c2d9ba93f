"""Compute only the rows that can be committed, from the last layer's queries to the logits.

head(mlp(Attention(Q(x), K(x), V(x))))[rows]  ->  head(mlp(Attention(Q(x[rows]), K(x), V(x))))
"""

from functools import cache

import onnx_ir as ir

from focus_passes.editing import (
    INT32,
    Ops,
    PassError,
    dims,
    finish,
    named,
    typed,
    upstream,
)
from focus_passes.layers import QUERY, find_attentions


def prune_rows(model: ir.Model) -> None:
    """Adds `rows`, int32 `[rows, batch]`, and leaves `logits` as `[batch, rows, vocabulary]`.

    A row of -1 is padding, and gives the logits of position 0. Requires that positions meet
    only in attention, which is so in a transformer.
    """
    graph, op = model.graph, Ops(model.graph)
    ids = named("prune_rows", graph.inputs, "ids")
    logits = named("prune_rows", graph.outputs, "logits")
    batch, length = dims(ids)
    last = find_attentions(model)[-1]
    needed_whole = upstream(last.inputs[QUERY + 1 :])

    rows = typed("rows", INT32, ["rows", batch])
    graph.inputs.append(rows)
    positions = op.Max(op.Transpose(rows, perm=[1, 0]), op.constant(0, INT32))
    flat = op.Add(positions, op.Unsqueeze(op.Mul(op.indices(ids, 0), op.size(ids, 1)), [1]))

    def gathered(value: ir.Value) -> ir.Value:
        """From `[batch, 1..., length, ...]`."""
        shape = dims(value)
        axis = shape.index(length)
        if axis == 0 or any(size != 1 for size in shape[1:axis]):
            raise PassError("prune_rows", f"cannot take rows of {value.name!r}, {shape}")
        table = op.Reshape(value, [-1, *shape[axis + 1 :]])
        taken = op.Gather(table, flat)
        return op.Unsqueeze(taken, list(range(1, axis))) if axis > 1 else taken

    @cache
    def pruned(value: ir.Value) -> ir.Value:
        if length not in dims(value):
            return value
        if value in needed_whole or (node := value.producer()) is None:
            return gathered(value)
        inputs = [
            x if x is None or (node is last and index != QUERY) else pruned(x)
            for index, x in enumerate(node.inputs)
        ]
        result = op.node(node.op_type, inputs, node.attributes).outputs[0]
        result.type = value.type
        result.shape = ir.Shape([batch, *("rows" if d == length else d for d in dims(value)[1:])])
        return result

    graph.outputs[graph.outputs.index(logits)] = result = pruned(logits)
    logits.name, result.name = None, "logits"
    finish(model)
