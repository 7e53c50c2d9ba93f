"""Make another exporter's graph plain: fix its shapes, fold what they drive, then free the batch.

Exporters spell shape arithmetic in many ways, and few survive symbolic inference. With every size
known it all folds away.
"""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass
from onnxscript.version_converter import convert_version

from focus_passes.editing import Ops, constant_of, dims, finish, named
from focus_passes.lower_opset import OPSET
from focus_passes.simplify import simplify

WITH_ATTENTION = 23


def fix_shapes(model: ir.Model, shape: Sequence[int], output: str) -> None:
    """Gives the one input this shape, and leaves `output` alone, as `[tiles, ...]` `embeddings`."""
    graph = model.graph
    graph.outputs[:] = [named("fix_shapes", graph.outputs, output)]
    InlinePass()(model)
    if model.opset_imports[""] < OPSET:
        convert_version(model, OPSET, fallback=True)
        graph = model.graph
    model.opset_imports[""] = max(model.opset_imports[""], WITH_ATTENTION)
    model.ir_version = max(model.ir_version, 10)
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    graph.inputs[0].shape = ir.Shape(shape)
    simplify(model, fold_all=True)
    result = graph.outputs[0]
    if len(dims(result)) == 2:  # one token, such as a pooled vector or logits
        graph.outputs[0] = Ops(graph).Unsqueeze(result, [1])
        graph.outputs[0].type, result.name = result.type, "pooled"
    graph.outputs[0].name = "embeddings"
    finish(model)


def free_batch(model: ir.Model) -> None:
    """Makes axis 0 dynamic, assuming that it is the outermost throughout. Check the result."""
    graph, op = model.graph, Ops(model.graph)
    (pixels,) = graph.inputs
    batch, activations = dims(pixels)[0], {pixels}
    for node in list(graph):
        if activations.isdisjoint(node.inputs):
            continue
        activations.update(node.outputs)
        if node.op_type == "Reshape":
            node.replace_input_with(1, op.constant([-1, *dims(node.outputs[0])[1:]]))
        elif node.op_type == "Concat":  # of CLS, which was repeated for each tile
            for index, value in enumerate(node.inputs):
                if (token := constant_of(value)) is not None:
                    shape = op.Concat(op.Shape(pixels, end=1), token.shape[1:], axis=0)
                    node.replace_input_with(index, op.Expand(token[:1], shape))
    for value in activations:
        first, *rest = dims(value)
        value.shape = ir.Shape(["tiles" if first == batch else None, *rest])
    finish(model)
