"""Bring attention, however another exporter spelt it, to the one form that the passes work on.

MatMul(Softmax(MatMul(q, k^T) * scale), v)  ->  Attention(q, k, v)
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from focus_passes.editing import (
    Ops,
    PassError,
    constant_of,
    dims,
    finish,
    operand,
    producer,
    replace,
)
from focus_passes.gather_keys import SWAP
from focus_passes.layers import KEY, MASK, QUERY, VALUE

NEAR_MISSES = ("MatMul", "Softmax", "Einsum", "Attention", "MultiHeadAttention")


def recognize_attention(model: ir.Model) -> None:
    """Requires `fix_shapes`. Ensures `[tiles, heads, tokens, size]` operands, and no empty mask."""
    graph = model.graph
    found = Counter(f"{n.domain} {n.op_type}".strip() for n in graph if n.op_type in NEAR_MISSES)
    tiles = dims(graph.inputs[0])[0]
    for node in list(graph):
        if node.op_type == "MatMul":
            _from_products(graph, node, tiles)
        elif (node.domain, node.op_type) == ("", "Attention"):
            _from_operator(graph, node)
    finish(model)
    recognized = sum((node.domain, node.op_type) == ("", "Attention") for node in graph)
    # A layer that was missed would shift the numbers of those after it.
    shapes = (dims(node.outputs[0]) for node in graph if node.op_type == "Softmax")
    if not recognized or any(len(shape) > 2 and shape[-1] == shape[-2] for shape in shapes):
        listed = ", ".join(f"{count} {name}" for name, count in found.items()) or "none of these"
        raise PassError(
            "recognize_attention",
            f"attention was found in {f'only {recognized} layers' if recognized else 'no layer'}. "
            "Looked for ONNX's own Attention operator, and for MatMul of queries and keys, Softmax "
            "over the last axis, then MatMul with values, with only scaling, a mask or casts "
            f"between them. The graph has {listed}",
        )


def _from_products(graph: ir.Graph, mixing: ir.Node, tiles: int) -> None:
    weights = operand(mixing, 0)
    while node := producer(weights, "Cast", "Dropout", "Where"):
        if node.op_type == "Where" and not producer(node.inputs[0], "IsNaN"):
            return
        weights = operand(node, 2 if node.op_type == "Where" else 0)  # which zeroes empty rows
    softmax = producer(weights, "Softmax")
    if not softmax or softmax.attributes.get_int("axis", -1) not in (-1, len(dims(weights)) - 1):
        return
    logits, mask = operand(softmax, 0), None
    while cast := producer(logits, "Cast"):
        logits = operand(cast, 0)
    if add := producer(logits, "Add"):
        logits, mask = sorted((operand(add, 0), operand(add, 1)), key=_is_constant)
    logits, scale = _unscaled(logits)
    product = producer(logits, "MatMul")
    if not product or len(dims(logits)) not in (3, 4):
        return

    op = Ops(graph)
    queries, query_scale = _heads(op, operand(product, 0), tiles)
    keys, key_scale = _heads(op, operand(product, 1), tiles, transposed=True)
    values, value_scale = _heads(op, operand(mixing, 1), tiles)
    result = op.Attention(
        queries, keys, values, *_masks(mask), scale=scale * query_scale * key_scale
    )
    result = result if value_scale == 1 else op.Mul(result, value_scale)
    shape = dims(mixing.outputs[0])
    replace(graph, mixing.outputs[0], result if len(shape) == 4 else op.Reshape(result, shape))


def _from_operator(graph: ir.Graph, attention: ir.Node) -> None:
    op = Ops(graph)
    if len(attention.inputs) == MASK + 1 and not _masks(attention.inputs[MASK]):
        attention.resize_inputs(MASK)
    result = attention.outputs[0]
    if len(dims(result)) == 4:
        return
    attributes = dict(attention.attributes)
    counts = [attributes.pop(f"{kind}_num_heads").as_int() for kind in ("q", "kv")]
    operands = [
        op.Transpose(op.Reshape(operand(attention, n), [0, 0, counts[n > QUERY], -1]), perm=SWAP)
        for n in (QUERY, KEY, VALUE)
    ]
    heads = op.node("Attention", [*operands, *attention.inputs[MASK:]], attributes).outputs[0]
    replace(graph, result, op.Reshape(op.Transpose(heads, perm=SWAP), dims(result)))


def _masks(mask: ir.Value | None) -> list[ir.Value]:
    """The mask, unless it hides nothing."""
    given = constant_of(mask)
    is_empty = given is not None and (given.all() if given.dtype == bool else not given.any())
    return [] if mask is None or is_empty else [mask]


def _heads(
    op: Ops, value: ir.Value, tiles: int, *, transposed: bool = False
) -> tuple[ir.Value, float]:
    """`[tiles, heads, tokens, size]`, and a factor that was taken out of it.

    It is cut straight from the projection if that is all the moves since then amount to, which is
    found by making the same moves on numbered elements.
    """
    shape = [tiles, -1, *dims(value)[-2:]]
    for source, scale, moves in reversed(list(_history(value))):
        numbers = np.arange(np.prod(dims(source))).reshape(dims(source))
        moved = numbers
        for node in reversed(moves):
            if node.op_type == "Transpose":
                moved = moved.transpose(node.attributes.get_ints("perm"))
            else:
                moved = moved.reshape(dims(node.outputs[0]))
        moved = moved.reshape(shape).swapaxes(2, 3) if transposed else moved.reshape(shape)
        by_token = moved.transpose(SWAP)
        if np.array_equal(by_token.ravel(), numbers.ravel()):
            return op.Transpose(op.Reshape(source, by_token.shape), perm=SWAP), scale
    heads = op.Reshape(value, shape)
    return op.Transpose(heads, perm=[0, 1, 3, 2]) if transposed else heads, 1.0


def _history(value: ir.Value) -> Iterator[tuple[ir.Value, float, list[ir.Node]]]:
    """Each value that this one is only moved and scaled from, nearest first."""
    scale, moves = 1.0, list[ir.Node]()
    while True:
        value, factor = _unscaled(value)
        scale *= factor
        yield value, scale, moves
        if (node := producer(value, "Transpose", "Reshape", "Squeeze", "Unsqueeze")) is None:
            return
        value, moves = operand(node, 0), [*moves, node]


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    scale = 1.0
    while node := producer(value, "Mul", "Div"):
        pair = operand(node, 0), operand(node, 1)
        source, factor = sorted(pair, key=_is_constant) if node.op_type == "Mul" else pair
        if (number := constant_of(factor)) is None or number.size != 1:
            break
        value, scale = source, scale * number.item() ** (1 if node.op_type == "Mul" else -1)
    return value, scale


def _is_constant(value: ir.Value) -> bool:
    return value.const_value is not None
