"""The mask's fast form: project and attend to the kept tokens only.

Attention(q, K(x), V(x), mask)  ->  Attention(q, K(x[slots]), V(x[slots]))
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from focus_passes.editing import Ops, dims, finish, named, operand, typed
from focus_passes.layers import MASK, Layer


def gather_keys(model: ir.Model, layers: Sequence[Layer], *, spare_slot: bool) -> None:
    """Replaces the input `keep` by `slots`, int32 `[tiles, kept]`: the kept tokens, in any order.

    With `spare_slot`, a slot may hold -1 and is then blanked by the mask. That gives a fixed shape
    to a model whose CLS token is kept whether or not it was selected.
    """
    graph, op = model.graph, Ops(model.graph)
    keep = named("gather_keys", graph.inputs, "keep")
    tiles, tokens = dims(keep)
    slots = typed("slots", ir.DataType.INT32, [tiles, "kept"])
    graph.inputs[graph.inputs.index(keep)] = slots
    for layer in layers:
        _forget_shapes_from(operand(layer.attention, MASK))
        if not spare_slot:
            layer.attention.resize_inputs(MASK)
    keep.replace_all_uses_with(op.Greater(slots, np.int32(-1)))

    # A flat Gather, because ONNX Runtime's CUDA GatherND copies from the host on every run.
    first_rows = op.Mul(op.indices(slots, 0), np.int32(tokens))
    rows = op.Add(op.Max(slots, np.int32(0)), op.Unsqueeze(first_rows, [1]))

    gathered: dict[ir.Value, ir.Value] = {}
    for layer in layers:
        for projection in (layer.keys, layer.values):
            source = operand(projection.matmul, 0)
            if source not in gathered:
                gathered[source] = op.Gather(op.Reshape(source, [-1, dims(source)[-1]]), rows)
            projection.matmul.replace_input_with(0, gathered[source])
            heads = dims(projection.reshape.outputs[0])[2:]
            projection.reshape.replace_input_with(1, op.constant([0, 0, *heads]))
            projection.reshape.attributes.pop("allowzero", None)
            _forget_shapes_from(projection.transpose.outputs[0], until=gathered[source])
    finish(model)


def _forget_shapes_from(value: ir.Value | None, until: ir.Value | None = None) -> None:
    """Walk up first inputs: these values now have `kept` tokens, and are inferred again."""
    while value is not None and value is not until and (node := value.producer()) is not None:
        value.shape = None
        value = node.inputs[0]
