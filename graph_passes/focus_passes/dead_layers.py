"""Drop what no output depends on, such as the layers after LLaVA's feature layer."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass


def drop_dead_layers(model: ir.Model) -> None:
    """Ensures that every node and weight left feeds an output."""
    RemoveUnusedNodesPass()(model)
