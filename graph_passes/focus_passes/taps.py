"""Add outputs: what selection and analysis read, and one that shows whether a result is finite."""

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
    form on a GPU, for a fixed number of tokens. Otherwise a row of ones multiplies the layer's own.
    """
    op = Ops(model.graph)
    heads = dims(layers[0].values)[1]
    sums = [(_received_again if keep_fused else _received)(op, layer) for layer in layers]
    total = op.ReduceSum(reduce(op.Add, sums), [1, 2], keepdims=0)
    mean = op.Mul(total, 1 / (heads * len(layers)))
    add_output(model.graph, mean, "importance", FLOAT, dims(layers[0].output)[:2])
    finish(model)


def tap_attention(model: ir.Model, layers: Sequence[Layer], *, has_cls: bool) -> None:
    """Adds `attention` `[tiles, layers, heads, tokens]`: CLS's, or else the mean over queries."""
    op = Ops(model.graph)
    tiles, heads, tokens, _ = dims(layers[0].values)
    if has_cls:
        firsts = (op.Slice(operand(layer.attention, QUERY), [0], [1], [2]) for layer in layers)
        rows = [
            probabilities(op, layer.attention, q) for layer, q in zip(layers, firsts, strict=True)
        ]
    else:
        rows = [_received(op, layer) for layer in layers]
    stacked = op.Transpose(op.Concat(*rows, axis=2), perm=[0, 2, 1, 3])
    shares = op.Div(stacked, op.ReduceSum(stacked, [3]))
    add_output(model.graph, shares, "attention", FLOAT, [tiles, len(layers), heads, tokens])
    finish(model)


def _received(op: Ops, layer: Layer) -> ir.Value:
    """`[tiles, heads, 1, tokens]`: the sum of the layer's probabilities over its queries."""
    _, heads, tokens, _ = dims(layer.values)
    weights = expand_attention(op.graph, layer.attention)
    if windows := layer.windows:
        present = op.Unsqueeze(op.Cast(windows.present, to=FLOAT), [1, 2])
        sums = op.Transpose(_weighted_sum(op, present, weights), perm=[0, 1, 3, 2])
        return op.Transpose(windows.join(sums, heads, 1), perm=[0, 1, 3, 2])
    if isinstance(tokens, int):
        # Ones that are computed: for a constant, OpenVINO widens all the probabilities to fp32.
        column = op.Transpose(op.Slice(layer.values, [0], [1], [3]), perm=[0, 1, 3, 2])
        return _weighted_sum(op, op.Add(op.Mul(column, 0.0), 1.0), weights)
    ones = op.Expand([[1.0]], op.Shape(layer.values, start=2, end=3))
    return _weighted_sum(op, ones, weights)


def _received_again(op: Ops, layer: Layer) -> ir.Value:
    queries, tokens = operand(layer.attention, QUERY), dims(layer.values)[2]
    size = -(-tokens // -(-tokens // QUERY_CHUNK))
    sums = []
    for start in range(0, tokens, size):
        end = min(start + size, tokens)
        weights = probabilities(op, layer.attention, op.Slice(queries, [start], [end], [2]))
        sums.append(_weighted_sum(op, np.ones((1, end - start), np.float32), weights))
    return reduce(op.Add, sums)


def _weighted_sum(op: Ops, row: ir.Value | np.ndarray, weights: ir.Value) -> ir.Value:
    # The cast keeps the sum over heads and layers in fp32 when the graph goes to half precision.
    return op.Cast(op.MatMul(row, weights), to=FLOAT)


def tap_total(model: ir.Model) -> None:
    """Adds `total` `[tiles]`, the sum of the embeddings: finite only if they all are.

    A host can then refuse an overflow without reading the embeddings, or copying them to itself.
    """
    embeddings = named("tap_total", model.graph.outputs, "embeddings")
    op = Ops(model.graph)
    total = op.ReduceSum(op.Cast(embeddings, to=FLOAT), [1, 2], keepdims=0)
    add_output(model.graph, total, "total", FLOAT, dims(embeddings)[:1])
    finish(model)
