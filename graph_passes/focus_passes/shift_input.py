"""UVC: shift what each head returns, at the answer positions that are still masked.

MatMul(heads, W_out)  ->  MatMul(heads + masked * shift[layer], W_out)
"""

import onnx_ir as ir

from focus_passes.editing import FLOAT, Ops, dims, finish, named, operand, typed
from focus_passes.layers import QUERY, find_attentions, output_projection


def add_shift_input(model: ir.Model, mask_id: int) -> None:
    """Adds `answer`, bool `[batch, length]`, and `shift`, `[layers, heads, head size]`.

    `answer` tells a mask that is to be filled from one that guidance has put in the prompt.
    """
    graph, op = model.graph, Ops(model.graph)
    ids = named("add_shift_input", graph.inputs, "ids")
    attentions = find_attentions(model)
    _, heads, _, size = dims(operand(attentions[0], QUERY))
    answer = typed("answer", ir.DataType.BOOL, dims(ids))
    shift = typed("shift", FLOAT, [len(attentions), heads, size])
    graph.inputs.extend([answer, shift])

    is_mask = op.Equal(ids, op.constant(mask_id, ids.dtype))
    masked = op.Unsqueeze(op.Cast(op.And(answer, is_mask), to=FLOAT), [2])
    table = op.Reshape(shift, [len(attentions), heads * size])
    for number, attention in enumerate(attentions):
        projection = output_projection(attention)
        shifted = op.Add(operand(projection, 0), op.Mul(masked, op.Gather(table, number)))
        projection.replace_input_with(0, shifted)
    finish(model)
