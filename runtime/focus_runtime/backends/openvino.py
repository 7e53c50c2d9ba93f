"""OpenVINO: the fast default on x86 CPUs, in bf16 where the CPU has it."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from focus_runtime.backends.base import Backend, require
from focus_runtime.backends.cpu import CpuBackend
from focus_runtime.errors import MismatchError, UnavailableError
from focus_runtime.folder import Folder
from focus_runtime.manifest import STAGES
from focus_runtime.probe import proven

log = logging.getLogger(__name__)


def openvino() -> ModuleType:
    """Importing OpenVINO reports to its telemetry package, unless that fails to import."""
    blocked = "openvino_telemetry" not in sys.modules
    if blocked:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return require("openvino", "openvino")
    finally:
        if blocked:
            del sys.modules["openvino_telemetry"]


def cpu_has_bf16() -> bool:
    return "BF16" in openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def check_bf16() -> None:
    if not cpu_has_bf16():
        raise UnavailableError("This CPU has no bf16. Export without --precision, or in fp32.")


def compile_graph(path: Path, *, bf16: bool) -> Any:
    """An inference request for one tile at a time."""
    core = openvino().Core()
    model = core.read_model(path)
    model.reshape({port: [1, *list(port.partial_shape)[1:]] for port in model.inputs})
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32"}
    return core.compile_model(model, "CPU", config).create_infer_request()


class OpenVino(CpuBackend):
    name = "openvino"

    def __init__(self, folder: Folder, precision: str, *, bf16: bool) -> None:
        version = openvino().__version__.split("-")[0]
        device = openvino().Core().get_property("CPU", "FULL_DEVICE_NAME").strip()
        super().__init__(folder, f"OpenVINO {version}", precision, device)
        if precision == "bf16" and not bf16:
            self.description += " weights widened to fp32"
        self._stages = [compile_graph(folder.path / name, bf16=bf16) for name in STAGES]

    def _run_stage(self, stage: int, feeds: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        results = self._stages[stage].infer(feeds, share_inputs=True, share_outputs=True)
        return list(results.values())


def load(folder: Folder) -> Backend:
    precision = folder.manifest.precision
    if precision == "fp16":
        raise UnavailableError("OpenVINO would compute this folder in fp32. Use onnxruntime.")
    if precision == "bf16":
        # A GPU's bf16 folder runs on any CPU, or exporting it there could not verify it.
        if folder.manifest.target == "cpu":
            check_bf16()
        return proven(folder, OpenVino(folder, "bf16", bf16=cpu_has_bf16()))
    if precision == "auto" and cpu_has_bf16():
        try:
            return proven(folder, OpenVino(folder, "bf16", bf16=True))
        except MismatchError as error:
            log.warning("bf16 is too coarse for this model, so fp32 is used. %s", error)
    return proven(folder, OpenVino(folder, "fp32", bf16=False))
