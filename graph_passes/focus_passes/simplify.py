"""Turn a raw trace into a plain graph without copying its weights."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import (
    ClearMetadataAndDocStringPass,
    IdentityEliminationPass,
    LiftConstantsToInitializersPass,
)
from onnxscript.optimizer import fold_constants

from focus_passes.editing import Ops, dims, finish, operand
from focus_passes.streaming import Streamed


def simplify(model: ir.Model, *, fold_all: bool = False) -> None:
    """Ensures that weights feed their MatMul directly, and that reshapes have constant targets.

    A reshape that reads its sizes from the graph's input would tie stage 2 to stage 1, and pruned
    rows to the length. Streamed weights keep their Transpose, so that they are copied as they lie.
    `fold_all` also computes large constants, such as a table of positions.
    """
    # A trace's metadata holds stack traces, with the paths of the machine that made it.
    ClearMetadataAndDocStringPass()(model)
    fold_constants(
        model,
        onnx_shape_inference=fold_all,
        should_fold=lambda node: False if _copies_a_weight(node, fold_all) else fold_all or None,
    )
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    IdentityEliminationPass()(model)
    finish(model)
    for node in list(model.graph):
        if node.op_type == "Transpose":
            weight = operand(node, 0).const_value
            if weight is not None and not isinstance(weight, Streamed):
                _transpose_lazily(model.graph, node)
        elif node.op_type == "Reshape":
            _fix_target(model.graph, node)
    finish(model)


def _copies_a_weight(node: ir.Node, fold_all: bool) -> bool:
    if node.op_type == "Transpose":
        return not fold_all or any(r.op_type == "MatMul" for r in node.outputs[0].consumers())
    return any(
        isinstance(value.const_value, Streamed) for value in node.inputs if value is not None
    )


def _transpose_lazily(graph: ir.Graph, node: ir.Node) -> None:
    """The copy is made when the weight is written, so only one exists at a time."""
    source, result = operand(node, 0), node.outputs[0]
    weight, order = source.const_value, node.attributes.get_ints("perm")
    assert weight is not None
    tensor = ir.LazyTensor(
        lambda: ir.tensor(np.ascontiguousarray(weight.numpy().transpose(order))),
        weight.dtype,
        ir.Shape(dims(result)),
    )
    value = ir.Value(
        name=f"{source.name}.{result.name}",
        const_value=tensor,
        type=result.type,
        shape=result.shape,
    )
    graph.register_initializer(value)
    result.replace_all_uses_with(value)


def _fix_target(graph: ir.Graph, node: ir.Node) -> None:
    shape = node.outputs[0].shape
    if shape is None:
        return
    target = [dim if isinstance(dim, int) else -1 for dim in shape]
    if target.count(-1) > 1:  # 0 keeps the input's size on that axis
        for axis, (old, new) in enumerate(zip(operand(node, 0).shape or (), shape, strict=False)):
            target[axis] = 0 if target[axis] == -1 and old == new else target[axis]
    if target.count(-1) == 1 or (0 in target and -1 not in target):
        node.replace_input_with(1, Ops(graph).constant(target))
        node.attributes.pop("allowzero", None)
