"""The folder's graphs through `torch.compile`: for GPU hosts that have PyTorch but no TensorRT."""

import shutil
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from focus_runtime.backends.base import Backend, precision_as_written, require
from focus_runtime.backends.cpu import CpuBackend
from focus_runtime.backends.cpu_decoder import CpuDecoder, Runner
from focus_runtime.cuda.device import Device, find_gpu
from focus_runtime.errors import UnavailableError
from focus_runtime.folder import Folder
from focus_runtime.manifest import STAGES, DecoderManifest, EncoderManifest
from focus_runtime.probe import proven

NAME = "torch"
EXTRA = "the `torch` extra"


class TorchCpu(CpuBackend):
    name = NAME

    def __init__(
        self, folder: Folder[EncoderManifest], open_graph: Callable[[str], Runner], *labels: str
    ) -> None:
        super().__init__(folder, *labels)
        self._stages = [open_graph(name) for name in STAGES]

    def _run_stage(self, stage: int, feeds: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        return list(self._stages[stage](feeds).values())


def _part(name: str) -> ModuleType:
    require("torch", EXTRA)
    require("onnx_ir", EXTRA)
    return import_module(f"focus_runtime.torch_graphs.{name}")


def check_torch_gpu() -> None:
    find_gpu()  # first, as importing torch takes seconds
    if not require("torch", EXTRA).cuda.is_available():
        raise UnavailableError("This PyTorch cannot use the GPU. Install its CUDA build.")


def load_on_gpu(folder: Folder[Any]) -> Backend:
    check_torch_gpu()
    on_gpu, device = _part("on_gpu"), Device()
    kind = (
        on_gpu.TorchGpuDecoder if isinstance(folder.manifest, DecoderManifest) else on_gpu.TorchGpu
    )
    with device.current():
        backend: Backend = proven(folder, kind(folder, device))
    return backend


def load(folder: Folder[Any]) -> Backend:
    """On the GPU, or on the CPU of a machine that has none."""
    try:
        find_gpu()
    except UnavailableError:
        if not shutil.which("nvidia-smi"):
            return _load_on_cpu(folder)
    return load_on_gpu(folder)


def _load_on_cpu(folder: Folder[Any]) -> Backend:
    compiled, torch = _part("compiled"), require("torch", EXTRA)
    labels = f"PyTorch {torch.__version__}", precision_as_written(folder.manifest)

    def open_graph(graph: str) -> Runner:
        runner: Runner = compiled.CompiledGraph(folder.path / graph, torch.device("cpu")).on_arrays
        return runner

    if isinstance(folder.manifest, DecoderManifest):
        return proven(folder, CpuDecoder(folder, NAME, open_graph, *labels))
    return proven(folder, TorchCpu(folder, open_graph, *labels))
