"""The value-mean strategy: in the focus layers, tokens that are not kept carry the mean value.

Attention(q, k, v)  ->  Attention(q, k, Where(keep, v, the mean of v over all tokens))
"""

from collections.abc import Sequence

import onnx_ir as ir

from focus_passes.editing import Ops, finish, named, replace_uses
from focus_passes.layers import Layer


def mean_values(model: ir.Model, layers: Sequence[Layer]) -> None:
    """Requires `keep`."""
    op = Ops(model.graph)
    keep = op.Unsqueeze(named("mean_values", model.graph.outputs, "keep"), [1, 3])
    for layer in layers:
        replace_uses(layer.values, lambda v: op.Where(keep, v, op.ReduceMean(v, [2])))
    finish(model)
