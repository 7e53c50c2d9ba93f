"""A decoder on a CPU: one sequence at a time, with the sampler on ONNX Runtime in fp32."""

from collections.abc import Callable, Mapping

import numpy as np

from focus_runtime.backends.base import TensorShapes
from focus_runtime.backends.cpu import CPU_NAME
from focus_runtime.backends.decoder import DecoderBackend
from focus_runtime.backends.sessions import cpu_session, session_runner
from focus_runtime.decoding.tensors import CARRIED
from focus_runtime.folder import Folder
from focus_runtime.manifest import SAMPLER, DecoderManifest

# Inputs to outputs, which last until the next call.
Runner = Callable[[dict[str, np.ndarray]], Mapping[str, np.ndarray]]


class CpuDecoder(DecoderBackend):
    def __init__(
        self,
        folder: Folder[DecoderManifest],
        name: str,
        open_graph: Callable[[str], Runner],
        library: str,
        precision: str,
        device: str = CPU_NAME,
    ) -> None:
        # One sequence already fills the cores, and has no padding to compute.
        super().__init__(folder.manifest, library, device, precision, max_batch=1)
        self.name = name
        self._runners = {g: open_graph(g) for g in folder.manifest.graphs if g != SAMPLER}
        self._runners[SAMPLER] = session_runner(cpu_session(folder.path / SAMPLER))
        self._tensors: dict[str, np.ndarray] = {}

    def read(self, name: str) -> np.ndarray:
        return self._tensors[name].copy()

    def _write(self, name: str, array: np.ndarray) -> None:
        self._tensors[name] = array

    def _swap(self, cache: str, recorded: str) -> None:
        self._tensors[cache] = self._tensors.pop(recorded).copy()

    def _run(self, graph: str, shapes: TensorShapes) -> None:
        feeds = {name: self._tensors[name][: shapes[name][0]] for name in self.ports[graph].inputs}
        for name, array in self._runners[graph](feeds).items():
            self._tensors[CARRIED.get(name, name)] = array
