"""The mask's fast form: project and attend to the tokens that can count, and no others.

Attention(q, K(x), V(x), mask)  ->  Attention(q, K(x[keys]), V(x[keys]), mask[keys])
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from focus_passes.editing import HIDDEN, INT32, Ops, add_input, dims, finish, operand, producer
from focus_passes.layers import KEY, MASK, VALUE, Layer

SWAP = [0, 2, 1, 3]  # heads and tokens


def gather_keys(model: ir.Model, layers: Sequence[Layer]) -> None:
    """Adds the input `keys`, int32 `[tiles, keys]`: tokens in any order, or -1 for none.

    Requires `add_mask_input`, a fixed number of tokens, and no windows. Where more than a linear
    projection makes the keys or values, they are gathered after it.
    """
    graph, op = model.graph, Ops(model.graph)
    tiles, heads, tokens, size = dims(operand(layers[0].attention, KEY))
    keys = add_input(graph, "keys", INT32, [tiles, "keys"])
    # A flat Gather, because ONNX Runtime's CUDA GatherND copies from the host on every run.
    first_rows = op.Mul(op.indices(keys, 0), np.int32(tokens))
    rows = op.Add(op.Max(keys, np.int32(0)), op.Unsqueeze(first_rows, [1]))

    @cache
    def gathered(source: ir.Value, *row_shape: int) -> ir.Value:
        return op.Gather(op.Reshape(source, [-1, *row_shape]), rows)

    bias = gathered(operand(layers[0].attention, MASK))
    bias = op.Unsqueeze(op.Where(op.Less(keys, np.int32(0)), HIDDEN, bias), [1, 2])
    for layer in layers:
        layer.set_mask(bias)
        for index in (KEY, VALUE):
            whole = operand(layer.attention, index)
            if projection := _projection(whole):
                source, weight, offsets = projection
                part = op.MatMul(gathered(source, dims(source)[-1]), weight)
                part = op.Reshape(op.Add(part, *offsets) if offsets else part, [0, 0, heads, size])
            else:
                part = gathered(op.Transpose(whole, perm=SWAP), heads, size)
            layer.attention.replace_input_with(index, op.Transpose(part, perm=SWAP))
    finish(model)


def _projection(heads: ir.Value) -> tuple[ir.Value, ir.Value, list[ir.Value]] | None:
    """The input, weight and any bias of `MatMul -> [Add] -> Reshape -> Transpose`."""
    transpose = producer(heads, "Transpose")
    if transpose is None or list(transpose.attributes.get_ints("perm", ())) != SWAP:
        return None
    if (reshape := producer(transpose.inputs[0], "Reshape")) is None:
        return None
    add = producer(reshape.inputs[0], "Add")
    terms = [operand(add, 0), operand(add, 1)] if add else [operand(reshape, 0)]
    product, *offsets = sorted(terms, key=lambda term: term.const_value is not None)
    matmul = producer(product, "MatMul")
    if matmul is None or dims(product)[1:-1] != dims(heads)[2:3]:
        return None
    source, weight = operand(matmul, 0), operand(matmul, 1)
    if weight.const_value is None or any(len(dims(offset)) != 1 for offset in offsets):
        return None
    return source, weight, offsets
