"""PyTorch on our stream and buffers, where the selection kernel is part of its CUDA graph."""

from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from focus_runtime.backends.base import Ports, TensorShapes, tensor_type
from focus_runtime.backends.gpu import GpuBackend
from focus_runtime.backends.gpu_decoder import GpuDecoder
from focus_runtime.cuda.device import Device, Handle
from focus_runtime.folder import Folder
from focus_runtime.manifest import STAGES, DecoderManifest, EncoderManifest
from focus_runtime.torch_graphs.compiled import CompiledGraph

GPU = torch.device("cuda", 0)
LIBRARY = f"PyTorch {torch.__version__}"
MOST_CAPTURED = 6  # a cached answer takes turns among four


class Stage:
    def __init__(self, path: Path, ports: Ports) -> None:
        self._graph, self._ports = CompiledGraph(path, GPU), ports
        self._tensors: dict[str, torch.Tensor] = {}

    def bind(self, shapes: TensorShapes, buffers: dict[str, Handle]) -> None:
        names = (*self._ports.inputs, *self._ports.outputs)
        self._tensors = {n: view(int(buffers[n]), shapes[n], tensor_type(n)) for n in names}

    def enqueue(self) -> None:
        for name, result in self._graph(self._tensors).items():
            self._tensors[name].copy_(result)


def view(address: int, shape: Sequence[int], dtype: type[np.generic]) -> torch.Tensor:
    interface = {
        "version": 2,
        "typestr": np.dtype(dtype).str,
        "shape": shape,
        "data": (address, False),
    }
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=GPU)


def capture(work: Callable[[], None]) -> Any:
    """On the current stream. PyTorch has to do this itself, to keep the memory that `work` uses."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="relaxed")
    try:
        work()
    finally:
        graph.capture_end()
    return graph


class TorchGpu(GpuBackend):
    name = "torch"

    def __init__(self, folder: Folder[EncoderManifest], device: Device) -> None:
        super().__init__(folder.manifest, LIBRARY, device)
        self._captures = True  # here a loop's trips are counted on the host
        self._captured: Any = None
        self._stream = torch.cuda.ExternalStream(int(device.stream), GPU)
        self._stages = [Stage(folder.path / n, p) for n, p in zip(STAGES, self.ports, strict=True)]

    def _bind(self, shapes: TensorShapes, buffers: dict[str, Handle]) -> None:
        self._captured = None
        for stage in self._stages:
            stage.bind(shapes, buffers)

    def _enqueue(self, select: Callable[[], None] | None, *, replay: bool) -> None:
        def work() -> None:
            self._stages[0].enqueue()
            if select:
                select()
            self._stages[1].enqueue()

        with torch.cuda.stream(self._stream):
            if replay:
                self._captured = self._captured or capture(work)
                self._captured.replay()
            else:
                work()


class TorchGpuDecoder(GpuDecoder):
    name = "torch"

    def __init__(self, folder: Folder[DecoderManifest], device: Device) -> None:
        super().__init__(folder.manifest, LIBRARY, device)
        self._stream = torch.cuda.ExternalStream(int(device.stream), GPU)
        self._stages = {n: Stage(folder.path / n, ports) for n, ports in self.ports.items()}
        self._layouts: dict[str, object] = {}
        self._captured: dict[object, Any] = {}  # by layout, oldest first; None after one run

    def _bind(self, graph: str, shapes: TensorShapes) -> None:
        self._stages[graph].bind(shapes, self._buffers)
        self._layouts[graph] = tuple(
            (n, shape, int(self._buffers[n])) for n, shape in shapes.items()
        )
        for layout in list(self._captured)[:-MOST_CAPTURED]:
            del self._captured[layout]

    def _enqueue(self, graph: str) -> None:
        layout, work = self._layouts[graph], self._stages[graph].enqueue
        with torch.cuda.stream(self._stream):
            if layout in self._captured:
                self._captured[layout] = self._captured.pop(layout) or capture(work)
                self._captured[layout].replay()
            else:  # this run compiles, which cannot be captured
                work()
                self._captured[layout] = None
