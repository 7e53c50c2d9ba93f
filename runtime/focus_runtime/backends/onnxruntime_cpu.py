"""ONNX Runtime's CPU provider: runs everywhere."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from focus_runtime.backends.base import Backend, precision_as_written
from focus_runtime.backends.cpu import CpuBackend
from focus_runtime.backends.cpu_decoder import CpuDecoder, Runner
from focus_runtime.backends.sessions import (
    cpu_session,
    in_place_options,
    onnxruntime,
    session_runner,
)
from focus_runtime.errors import UnavailableError
from focus_runtime.folder import Folder
from focus_runtime.manifest import DECODER, STAGES, EncoderManifest
from focus_runtime.probe import proven

NAME = "onnxruntime"


class OnnxRuntimeCpu(CpuBackend):
    name = NAME

    def __init__(self, folder: Folder[EncoderManifest], library: str, precision: str) -> None:
        super().__init__(folder, library, precision)
        self._stages = [cpu_session(folder.path / name) for name in STAGES]

    def _run_stage(self, stage: int, feeds: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        return list(self._stages[stage].run(None, feeds))


def load(folder: Folder[Any]) -> Backend:
    precision = precision_as_written(folder.manifest)
    if precision == "bf16":
        raise UnavailableError("ONNX Runtime has no bf16 on a CPU. Export in fp16 or fp32.")
    library = f"ONNX Runtime {onnxruntime().__version__}"
    if isinstance(folder.manifest, EncoderManifest):
        return proven(folder, OnnxRuntimeCpu(folder, library, precision))

    def open_graph(graph: str) -> Runner:
        integers = folder.manifest.quantization is not None
        options = in_place_options(integers=integers) if graph == DECODER else None
        return session_runner(cpu_session(folder.path / graph, options))

    return proven(folder, CpuDecoder(folder, NAME, open_graph, library, precision))
