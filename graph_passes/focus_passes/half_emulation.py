"""Compute a half-precision graph on a CPU, with its true rounding and overflow.

CPU runtimes widen half types to fp32, which hides both. Here each node computes in fp32, as a
tensor core accumulates, and its result is rounded to the type that the graph declares.
"""

from functools import partial

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from focus_passes.editing import FLOAT, Ops, finish, replace_uses
from focus_passes.narrow_weights import widen_on_read

HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def emulate_half(model: ir.Model) -> None:
    """Leaves an fp32 graph as it is. Run the result without graph optimisation."""
    ShapeInferencePass()(model)
    for node in list(model.graph.all_nodes()):
        assert node.graph is not None
        op = Ops(node.graph)
        for value in node.outputs:
            if (half := value.dtype) in HALF:
                value.type = ir.TensorType(FLOAT)
                if node.op_type == "Cast":
                    node.attributes["to"] = ir.AttrInt64("to", FLOAT)
                if node.op_type not in ("Transpose", "Gather"):  # these only move what is rounded
                    replace_uses(value, partial(_rounded, op, half))
    for weight in model.graph.initializers.values():
        if weight.dtype in HALF:
            widen_on_read(model.graph, weight)
    finish(model)


def _rounded(op: Ops, half: ir.DataType | None, value: ir.Value) -> ir.Value:
    return op.Cast(op.Cast(value, to=half), to=FLOAT)
