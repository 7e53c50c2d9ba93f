"""ONNX Runtime's CPU provider: runs everywhere."""

from collections.abc import Sequence

import numpy as np

from focus_runtime.backends.base import Backend, precision_as_written
from focus_runtime.backends.cpu import CpuBackend
from focus_runtime.backends.sessions import cpu_session, onnxruntime
from focus_runtime.errors import UnavailableError
from focus_runtime.folder import Folder
from focus_runtime.manifest import STAGES
from focus_runtime.probe import proven


class OnnxRuntimeCpu(CpuBackend):
    name = "onnxruntime"

    def __init__(self, folder: Folder) -> None:
        precision = precision_as_written(folder.manifest)
        if precision == "bf16":
            raise UnavailableError("ONNX Runtime has no bf16 on a CPU. Export in fp16 or fp32.")
        super().__init__(folder, f"ONNX Runtime {onnxruntime().__version__}", precision)
        self._stages = [cpu_session(folder.path / name) for name in STAGES]

    def _run_stage(self, stage: int, feeds: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        return list(self._stages[stage].run(None, feeds))


def load(folder: Folder) -> Backend:
    return proven(folder, OnnxRuntimeCpu(folder))
