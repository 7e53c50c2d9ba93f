"""What UVC is calibrated on: what each head returns, averaged over the masked positions."""

import onnx_ir as ir

from focus_passes.editing import FLOAT, Ops, PassError, add_output, dims, finish, operand, producer
from focus_passes.layers import find_attentions, output_projection


def tap_activations(model: ir.Model) -> None:
    """Adds `activations` `[batch, layers, heads * head size]`, before each layer's own shift.

    Requires the shift input, whose positions it averages over. Where rows are pruned, the last
    layer has only those.
    """
    op = Ops(model.graph)
    means = []
    for attention in find_attentions(model):
        shifted = producer(operand(output_projection(attention), 0), "Add")
        if shifted is None or (shift := producer(operand(shifted, 1), "Mul")) is None:
            raise PassError("tap_activations", f"{attention.name!r} has no shift")
        heads, masked = operand(shifted, 0), operand(shift, 0)
        total = op.Cast(op.MatMul(op.Transpose(masked, perm=[0, 2, 1]), heads), to=FLOAT)
        means.append(op.Div(total, op.Max(op.ReduceSum(masked, [1]), 1.0)))
    batch, _, width = dims(heads)
    activations = op.Concat(*means, axis=1)
    add_output(model.graph, activations, "activations", FLOAT, [batch, len(means), width])
    finish(model)
