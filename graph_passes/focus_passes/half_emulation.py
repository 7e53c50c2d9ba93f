"""Compute a half-precision graph on a CPU, with its true rounding and overflow.

CPU runtimes widen half types to fp32, which hides both. Here each node computes in fp32, as a
tensor core accumulates, and its result is rounded to the type that the graph declares.
"""

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from focus_passes.editing import FLOAT, Ops, finish
from focus_passes.narrow_weights import widen_on_read

HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def emulate_half(model: ir.Model) -> None:
    """Leaves an fp32 graph as it is. Run the result without graph optimisation."""
    ShapeInferencePass()(model)
    graph, op = model.graph, Ops(model.graph)
    for node in list(graph):
        value = node.outputs[0]
        if (half := value.dtype) in HALF:
            uses = list(value.uses())
            value.type = ir.TensorType(FLOAT)
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", FLOAT)
            if node.op_type not in ("Transpose", "Gather"):  # these only move what is rounded
                rounded = op.Cast(op.Cast(value, to=half), to=FLOAT)
                for reader, index in uses:
                    reader.replace_input_with(index, rounded)
    for weight in graph.initializers.values():
        if weight.dtype in HALF:
            widen_on_read(graph, weight)
    finish(model)
