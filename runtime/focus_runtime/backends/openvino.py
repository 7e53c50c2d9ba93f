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
from focus_runtime.backends.cpu_decoder import CpuDecoder, Runner
from focus_runtime.errors import MismatchError, UnavailableError
from focus_runtime.folder import Folder
from focus_runtime.manifest import DECODER, STAGES, EncoderManifest
from focus_runtime.probe import proven

log = logging.getLogger(__name__)

NAME = "openvino"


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


def _read(path: Path) -> Any:
    try:
        return openvino().Core().read_model(path)
    except RuntimeError as error:
        if "outside the base directory" not in str(error):
            raise
        raise UnavailableError(
            f"The weights of {path} lie outside its folder, where OpenVINO will not read. If its "
            "files are links, copy it with `cp -rL`."
        ) from error


def compile_graph(path: Path, *, bf16: bool) -> Any:
    """An inference request for one tile at a time."""
    model = _read(path)
    by_tile = [port for port in model.inputs if len(port.partial_shape) > 1]
    model.reshape({port: [1, *list(port.partial_shape)[1:]] for port in by_tile})
    return _request(model, bf16=bf16)


def _decoder_graph(path: Path, *, bf16: bool) -> Runner:
    model = _read(path)
    for node in model.get_ops():
        # OpenVINO's own files carry this mark. Without it, it keeps a second, widened copy.
        if node.get_type_name() == "Convert" and _is_narrow_weight(node.input_value(0)):
            node.get_rt_info()["decompression_0"] = ""
    request = _request(model, bf16=bf16)

    def run(feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        results = request.infer(feeds, share_inputs=True, share_outputs=True)
        return {name: array for port, array in results.items() for name in port.names}

    return run


def _is_narrow_weight(value: Any) -> bool:
    narrow = value.get_element_type().get_type_name() in ("bf16", "f16")
    return narrow and bool(value.get_node().get_type_name() == "Constant")


def _request(model: Any, *, bf16: bool) -> Any:
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32"}
    if not bf16:  # or integer weights would round the activations too, which AVX2 cannot run
        config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"
    return openvino().Core().compile_model(model, "CPU", config).create_infer_request()


class OpenVino(CpuBackend):
    name = NAME

    def __init__(self, folder: Folder[EncoderManifest], *labels: str, bf16: bool) -> None:
        super().__init__(folder, *labels)
        self._stages = [compile_graph(folder.path / name, bf16=bf16) for name in STAGES]

    def _run_stage(self, stage: int, feeds: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        results = self._stages[stage].infer(feeds, share_inputs=True, share_outputs=True)
        return list(results.values())


def _open(folder: Folder[Any], precision: str, *, bf16: bool) -> Backend:
    library = f"OpenVINO {openvino().__version__.split('-')[0]}"
    device = openvino().Core().get_property("CPU", "FULL_DEVICE_NAME").strip()

    def open_graph(graph: str) -> Runner:
        return _decoder_graph(folder.path / graph, bf16=bf16 and graph == DECODER)

    backend: CpuBackend | CpuDecoder
    if isinstance(folder.manifest, EncoderManifest):
        backend = OpenVino(folder, library, precision, device, bf16=bf16)
    else:
        backend = CpuDecoder(folder, NAME, open_graph, library, precision, device)
    if precision == "bf16" and not bf16:
        backend.description += " weights widened to fp32"
    return proven(folder, backend)


def load(folder: Folder[Any]) -> Backend:
    precision = folder.manifest.precision
    if precision == "fp16":
        raise UnavailableError("OpenVINO would compute this folder in fp32. Use onnxruntime.")
    if precision == "bf16":
        # A GPU's bf16 folder runs on any CPU, or exporting it there could not verify it.
        if folder.manifest.target == "cpu":
            check_bf16()
        return _open(folder, "bf16", bf16=cpu_has_bf16())
    if precision == "auto" and cpu_has_bf16():
        try:
            return _open(folder, "bf16", bf16=True)
        except MismatchError as error:
            log.warning("bf16 is too coarse for this model, so fp32 is used. %s", error)
    return _open(folder, "fp32", bf16=False)
