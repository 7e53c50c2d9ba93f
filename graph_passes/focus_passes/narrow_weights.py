"""Keep a half-precision checkpoint's weights at their size in an fp32 graph.

MatMul(x, W)  ->  MatMul(x, Cast(W))        Gather(W, ids)  ->  Cast(Gather(W, ids))
"""

import onnx_ir as ir

from focus_passes.editing import FLOAT, Ops, finish, operand, replace
from focus_passes.streaming import Streamed, cast_lazily


def narrow_weights(model: ir.Model) -> None:
    """Changes no value. Applies to the streamed matrices, and comes last, as it orders nodes."""
    for weight in model.graph.initializers.values():
        tensor = weight.const_value
        if not isinstance(tensor, Streamed) or len(tensor.shape) < 2 or tensor.stored == FLOAT:
            continue
        weight.const_value = cast_lazily(tensor, tensor.stored)
        weight.type = ir.TensorType(tensor.stored)
        widen_on_read(model.graph, weight)
    finish(model)
    # ONNX Runtime computes a node's latest input first. With the casts earliest of all, it widens
    # each weight just before its use, and not every weight at the start.
    graph = model.graph
    casts = [node for node in graph if node.op_type == "Cast" and operand(node, 0).is_initializer()]
    graph.remove(casts)
    graph.insert_before(graph[0], casts)


def widen_on_read(graph: ir.Graph, weight: ir.Value) -> None:
    """Give a narrow weight's readers fp32. Of a table, only the rows that are taken are widened."""
    op = Ops(graph)
    for reader, index in list(weight.uses()):
        if reader.op_type == "Gather":
            rows = op.node("Gather", reader.inputs, reader.attributes).outputs[0]
            replace(graph, reader.outputs[0], op.Cast(rows, to=FLOAT))
        elif reader.op_type != "Cast":
            reader.replace_input_with(index, op.Cast(weight, to=FLOAT))
