"""Focus masking: no query in the focus layers attends to a token that is not kept.

Attention(q, k, v)  ->  Attention(q, k, v, Where(keep, 0, HIDDEN))
"""

from collections.abc import Sequence

import onnx_ir as ir

from focus_passes.editing import Ops, PassError, dims, finish, operand, typed
from focus_passes.layers import KEY, MASK, Layer

# Finite, so that a fused softmax never meets inf - inf, and within fp16 when added to a logit.
HIDDEN = -30000.0


def add_mask_input(model: ir.Model, layers: Sequence[Layer]) -> None:
    """Adds the input `keep`, bool `[tiles, tokens]`. Requires layers that have no mask yet."""
    tiles, _, tokens, _ = dims(operand(layers[0].attention, KEY))
    keep = typed("keep", ir.DataType.BOOL, [tiles, tokens])
    model.graph.inputs.append(keep)
    op = Ops(model.graph)
    bias = op.Unsqueeze(op.Where(keep, 0.0, HIDDEN), [1, 2])
    for layer in layers:
        if any(layer.attention.inputs[MASK:]):
            raise PassError("add_mask_input", f"{layer.attention.name!r} already has a mask")
        layer.attention.resize_inputs(MASK + 1)
        layer.attention.replace_input_with(MASK, bias)
    finish(model)
