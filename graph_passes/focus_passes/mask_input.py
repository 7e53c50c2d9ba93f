"""Focus masking: in the focus layers, tokens that are not kept get an offset to their logits.

Attention(q, k, v)  ->  Attention(q, k, v, Where(keep, 0, offset))
"""

from collections.abc import Sequence

import onnx_ir as ir

from focus_passes.editing import FLOAT, HIDDEN, Ops, PassError, add_input, finish, named, upstream
from focus_passes.layers import Layer


def add_mask_input(model: ir.Model, layers: Sequence[Layer]) -> None:
    """Adds the input `offset` `[1]`: HIDDEN, or a finite logit shift. Requires `keep`."""
    graph, op = model.graph, Ops(model.graph)
    keep = named("add_mask_input", graph.outputs, "keep")
    if not upstream([keep]).isdisjoint(layer.attention.outputs[0] for layer in layers):
        raise PassError("add_mask_input", "the focus layers must come after the source layers")
    row = op.Where(keep, 0.0, add_input(graph, "offset", FLOAT, [1]))
    biases = {
        windows: op.Unsqueeze(windows.split_row(row, HIDDEN) if windows else row, [1, 2])
        for windows in dict.fromkeys(layer.windows for layer in layers)
    }
    for layer in layers:
        if layer.mask is not None and not layer.windows:
            raise PassError("add_mask_input", f"{layer.attention.name!r} already has a mask")
        layer.set_mask(biases[layer.windows])
    finish(model)
