"""Run a graph with true half-precision rounding and overflow, on a CPU."""

import onnx_ir as ir
import onnxruntime

from focus_passes import emulate_half
from focus_runtime import Encoder
from focus_runtime.backends.cpu import CpuBackend
from focus_runtime.folder import open_folder
from focus_runtime.manifest import STAGES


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


class Emulated(CpuBackend):
    name = "emulated"

    def __init__(self, folder):
        super().__init__(folder, "GPU graphs", folder.manifest.precision, "emulated")
        self.stages = [rounding_session(folder.path / name) for name in STAGES]

    def _run_stage(self, stage, feeds):
        return self.stages[stage].run(None, feeds)


def in_true_half(path):
    """An encoder folder's engine, with a GPU's rounding and overflow."""
    folder = open_folder(path)
    return Encoder(folder.manifest, Emulated(folder))
