"""Add outputs: the two that selection reads, and one that shows whether a result is finite."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from focus_passes.editing import FLOAT, Ops, add_output, dims, finish, named, operand
from focus_passes.layers import QUERY, Layer
from focus_passes.lower_opset import expand_attention, probabilities

QUERY_CHUNK = 256


def tap_features(model: ir.Model, layer: Layer) -> None:
    """Adds `features` `[tiles, tokens, width]`: the hidden states that leave `layer`."""
    add_output(model.graph, layer.output, "features", FLOAT, dims(layer.output))


def tap_importance(model: ir.Model, layers: Sequence[Layer], *, keep_fused: bool) -> None:
    """Adds `importance` `[tiles, tokens]`: attention received, averaged over heads and `layers`.

    A layer whose probabilities have a second reader cannot run as one fused kernel. `keep_fused`
    leaves it alone and computes them again beside it, a chunk of queries at a time: the better
    form on a GPU. Otherwise a row of ones multiplies the layer's own: the better form on a CPU.
    """
    op = Ops(model.graph)
    tiles, heads, tokens, _ = dims(operand(layers[0].attention, QUERY))
    sums = []
    for layer in layers:
        if keep_fused:
            queries = operand(layer.attention, QUERY)
            chunks = -(-tokens // QUERY_CHUNK)
            size = -(-tokens // chunks)
            for start in range(0, tokens, size):
                chunk = op.Slice(queries, [start], [min(start + size, tokens)], [2])
                weights = probabilities(op, layer.attention, chunk)
                sums.append(_sum_over_queries(op, weights, min(size, tokens - start)))
        else:
            sums.append(
                _sum_over_queries(op, expand_attention(model.graph, layer.attention), tokens)
            )
    total = op.ReduceSum(reduce(op.Add, sums), [1, 2], keepdims=0)
    mean = op.Mul(total, 1 / (heads * len(layers)))
    add_output(model.graph, mean, "importance", FLOAT, [tiles, tokens])
    finish(model)


def _sum_over_queries(op: Ops, weights: ir.Value, queries: int) -> ir.Value:
    # The cast keeps the sum over heads and layers in fp32 when the graph goes to half precision.
    return op.Cast(op.MatMul(np.ones((1, queries), np.float32), weights), to=FLOAT)


def tap_total(model: ir.Model) -> None:
    """Adds `total` `[tiles]`, the sum of the embeddings: finite only if they all are.

    A host can then refuse an overflow without reading the embeddings, or copying them to itself.
    """
    embeddings = named("tap_total", model.graph.outputs, "embeddings")
    op = Ops(model.graph)
    total = op.ReduceSum(op.Cast(embeddings, to=FLOAT), [1, 2], keepdims=0)
    add_output(model.graph, total, "total", FLOAT, dims(embeddings)[:1])
    finish(model)
