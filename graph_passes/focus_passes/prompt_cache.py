"""Let a step take the prompt's keys and values from an earlier step, and compute only the rest.

Attention(q, k, v, mask)  ->  Attention(q, [cache, k], [cache, v], [cache's mask, mask])

It is the one graph that exact steps run too, so that a device holds the weights once.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from focus_passes.editing import (
    FLOAT,
    HIDDEN,
    INT32,
    Ops,
    add_input,
    add_output,
    dims,
    finish,
    named,
    operand,
    redirect,
)
from focus_passes.layers import KEY, MASK, VALUE, find_attentions


def add_prompt_cache(model: ir.Model) -> None:
    """Replaces `positions` by `start`, `fresh`, `record` and `cache_N`, and adds `recorded_N`.

    docs/engine-folder.md lists these tensors. Requires pruned rows and guidance.
    """
    graph, op = model.graph, Ops(model.graph)
    ids, guidance = (named("add_prompt_cache", graph.inputs, name) for name in ("ids", "guidance"))
    start = add_input(graph, "start", INT32, dims(ids)[:1])
    _compute_only_fresh(graph, start)

    record = add_input(graph, "record", INT32, ["record"])
    attentions = find_attentions(model)
    sequences, heads, _, size = dims(operand(attentions[0], KEY))
    caches: list[ir.Value] = []
    for attention in attentions:
        for index in (KEY, VALUE):
            number, fresh = len(caches), operand(attention, index)
            shape = [sequences, heads, "cached", size]
            caches.append(add_input(graph, f"cache_{number}", FLOAT, shape))
            joined = op.Concat(caches[-1], fresh, axis=2)
            joined.type, joined.shape = fresh.type, ir.Shape([sequences, heads, "keys", size])
            attention.replace_input_with(index, joined)
            shape[2] = "record"
            add_output(graph, op.Gather(fresh, record, axis=2), f"recorded_{number}", FLOAT, shape)

    starts = op.Reshape(op.Tile(start, op.Shape(guidance)), [-1, 1, 1, 1])
    unused = op.Where(op.Less(op.indices(caches[0], 2), starts), 0.0, HIDDEN)
    widened = cache(lambda mask: op.Concat(unused, mask, axis=3))
    for attention in attentions:
        attention.replace_input_with(MASK, widened(operand(attention, MASK)))
    finish(model)


def _compute_only_fresh(graph: ir.Graph, start: ir.Value) -> None:
    """The model sees each sequence from its `start` on."""
    op = Ops(graph)
    ids, present, answer, positions, rows = (
        named("add_prompt_cache", graph.inputs, name)
        for name in ("ids", "present", "answer", "positions", "rows")
    )
    length = dims(ids)[1]
    for value in (value for node in graph for value in node.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(["fresh" if size == length else size for size in value.shape])
    places = op.Add(op.Unsqueeze(start, [1]), add_input(graph, "fresh", INT32, ["fresh"]))
    readers = {value: list(value.uses()) for value in (ids, present, answer, positions, rows)}
    inside = op.Min(places, op.Sub(op.size(ids, 1), np.int32(1)))

    def taken(whole: ir.Value) -> ir.Value:
        return op.GatherElements(whole, inside, axis=1)

    replacements = {
        ids: taken(ids),
        answer: taken(answer),
        present: op.And(taken(present), op.Equal(places, inside)),
        positions: inside,
        rows: op.Sub(rows, start),
    }
    redirect(readers, replacements)
    graph.inputs.remove(positions)
