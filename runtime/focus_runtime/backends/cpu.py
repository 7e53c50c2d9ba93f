"""An encoder on a CPU: one tile at a time, with selection on ONNX Runtime."""

import platform
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from focus_runtime.backends.encoder import EncoderBackend
from focus_runtime.backends.sessions import cpu_session
from focus_runtime.backends.stages import Feeds
from focus_runtime.folder import Folder
from focus_runtime.manifest import SELECTION, EncoderManifest

CPU_NAME = f"{platform.machine()} CPU"


class CpuBackend(EncoderBackend):
    def __init__(
        self, folder: Folder[EncoderManifest], library: str, precision: str, device: str = CPU_NAME
    ) -> None:
        # One tile already fills the cores, and its activations stay in their caches.
        super().__init__(folder.manifest, library, device, precision, max_batch=1)
        self._selection = cpu_session(folder.path / SELECTION)

    def _run_batch(self, feeds: Feeds, count: int | None, wanted: dict[str, Any]) -> Feeds:
        first = {} if "features" in feeds else self._outputs(0, feeds)
        tensors = feeds | first
        self._ended("stage 1")
        if count is not None:
            problem = {
                "importance": tensors["importance"][0],
                "features": tensors.get("stand_in", tensors["features"])[0],
                "count": np.array([count]),
            }
            tensors["slots"] = self._selection.run(None, problem)[0][None]
            self._ended("selection")
        tensors |= self._outputs(1, {"keys": tensors["slots"]} | tensors)
        for name, array in wanted.items():
            array[...] = tensors[name]
        return first

    def _outputs(self, stage: int, tensors: Feeds) -> Feeds:
        inputs, outputs = self.ports[stage]
        results = self._run_stage(stage, {name: tensors[name] for name in inputs})
        return dict(zip(outputs, results, strict=True))

    @abstractmethod
    def _run_stage(self, stage: int, feeds: Feeds) -> Sequence[np.ndarray]:
        """The stage's outputs in the graph's order. They last until its next run."""
