"""Attend a chunk of queries at a time, so that memory is linear in the number of tokens.

p = Softmax(q k^T + mask); p v; ones p  ->  the same within a Loop over rows of q

Only a Loop suits every size: unrolled chunks would make a small image pay for the largest.
"""

import onnx_ir as ir

from focus_passes.editing import (
    BOOL,
    FLOAT,
    INT64,
    Ops,
    add_output,
    dims,
    finish,
    name_uniquely,
    operand,
    typed,
)


def loop_over_queries(model: ir.Model, chunk: int) -> None:
    """Rewrites each attention whose number of keys is not fixed. Requires one tile.

    It comes last, after `lower_opset` and `set_precision`: other passes do not look into a Loop.
    """
    for node in list(model.graph):
        if node.op_type == "Softmax" and not isinstance(dims(node.outputs[0])[-1], int):
            _loop(model.graph, node, chunk)
    name_uniquely(model.graph)
    finish(model)


def _loop(graph: ir.Graph, softmax: ir.Node, chunk: int) -> None:
    logits = softmax
    while logits.op_type != "MatMul":  # past the mask and any casts
        logits = _source(logits)
    queries = operand(logits, 0)
    _, heads, tokens, size = dims(queries)
    mixing, summing = (_reader(softmax.outputs[0], index) for index in (0, 1))

    op = Ops(graph)
    length = op.Shape(queries, start=2, end=3)
    count = op.Squeeze(length, [0])
    trips = op.Div(op.Add(count, chunk - 1), chunk)
    rows_each = op.Div(op.Add(count, op.Sub(trips, 1)), trips)  # TensorRT wants them all alike

    sums_shape = [1, heads, 1, tokens]
    inputs = [typed("trip", INT64, []), typed("go_on", BOOL, []), typed("first", INT64, [])]
    inputs += [typed("sums", FLOAT, sums_shape)] if summing else []
    body = ir.Graph(inputs, [], nodes=[], name="chunk")
    inner = Ops(body)
    rows = inner.Add(op.Range(0, rows_each, 1), inputs[2])
    copies = {queries: inner.Gather(queries, inner.Min(rows, inner.Sub(count, 1)), axis=2)}

    def copied(value: ir.Value, index: int = 0) -> ir.Value:
        """`value` for this chunk. Input `index` of its node, and input 0 of the rest, lead to q."""
        if value not in copies:
            node = value.producer()
            assert node is not None
            operands = [copies.get(operand(node, n), x) for n, x in enumerate(node.inputs)]
            operands[index] = copied(operand(node, index))
            copies[value] = inner.node(node.op_type, operands, node.attributes).outputs[0]
        return copies[value]

    add_output(body, inner.constant(True), "going_on", BOOL, [])  # TensorRT has no `go_on` to read
    add_output(body, inner.Add(inputs[2], rows_each), "next_first", INT64, [])
    start = [op.constant(0)]
    if summing:
        ones = operand(summing, 0)
        copies[ones] = inner.Unsqueeze(inner.Cast(inner.Less(rows, count), to=ones.dtype), [0])
        part = inner.Cast(copied(summing.outputs[0], 1), to=FLOAT)
        add_output(body, inner.Add(inputs[3], part), "next_sums", FLOAT, sums_shape)
        start += [op.Expand(0.0, op.Concat([1, heads, 1], length, axis=0))]
    if mixing:
        mixed = mixing.outputs[0]
        assert mixed.dtype is not None
        add_output(body, copied(mixed), "mixed", mixed.dtype, [1, heads, None, size])
    loop = op.node("Loop", [trips, None, *start], {"body": body}, outputs=len(body.outputs) - 1)

    if summing:
        (widened,) = summing.outputs[0].consumers()
        widened.outputs[0].replace_all_uses_with(loop.outputs[1])
    if mixing:
        stacked = op.Transpose(loop.outputs[-1], perm=[1, 2, 0, 3, 4])
        whole = op.Slice(op.Reshape(stacked, [1, heads, -1, size]), [0], length, [2])
        whole.type, whole.shape = mixed.type, mixed.shape
        mixed.replace_all_uses_with(whole)


def _source(node: ir.Node) -> ir.Node:
    source = operand(node, 0).producer()
    assert source is not None
    return source


def _reader(weights: ir.Value, index: int) -> ir.Node | None:
    """The MatMul that takes the probabilities, perhaps cast, as this input."""
    for node, place in weights.uses():
        if node.op_type == "Cast" and (found := _reader(node.outputs[0], index)):
            return found
        if node.op_type == "MatMul" and place == index:
            return node
    return None
