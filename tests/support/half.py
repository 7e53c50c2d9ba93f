"""Run a graph with true half-precision rounding and overflow, on a CPU.

CPU runtimes widen half types to fp32, which hides both. Here each node computes in fp32, as a
tensor core accumulates, and its result is rounded to the type that the graph declares.
"""

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes.common import ShapeInferencePass

from focus_passes.editing import FLOAT, Ops

HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def rounding_session(model):
    model = ir.load(model) if not isinstance(model, ir.Model) else model.clone()
    ShapeInferencePass()(model)
    graph = model.graph
    for weight in graph.initializers.values():
        if weight.const_value.dtype in HALF:
            weight.const_value = ir.tensor(weight.const_value.numpy().astype(np.float32))
            weight.type = ir.TensorType(FLOAT)
    for node in list(graph):
        value = node.outputs[0]
        if (half := value.dtype) in HALF:
            uses = list(value.uses())
            value.type = ir.TensorType(FLOAT)
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", FLOAT)
            rounded = Ops(graph).Cast(Ops(graph).Cast(value, to=half), to=FLOAT)
            for reader, index in uses:
                reader.replace_input_with(index, rounded)
    graph.sort()
    ir.external_data.load_to_model(model)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        ir.to_proto(model).SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
