"""Run a graph with true half-precision rounding and overflow, on a CPU."""

import onnx_ir as ir
import onnxruntime

from focus_passes import emulate_half


def rounding_session(model):
    model = ir.load(model) if not isinstance(model, ir.Model) else model.clone()
    emulate_half(model)
    ir.external_data.load_to_model(model)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        ir.to_proto(model).SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
