"""An encoder on a CPU: one tile at a time, with selection on ONNX Runtime."""

import platform
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from focus_runtime.backends.encoder import EncoderBackend, Outputs
from focus_runtime.backends.sessions import cpu_session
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

    def _run_batch(self, pixels: np.ndarray, count: int | None, outputs: Outputs) -> None:
        features, importance = self._run_stage(0, {"pixels": pixels})
        outputs.importance[...] = importance
        if count is not None:
            feeds = {
                "importance": importance[0],
                "features": features[0],
                "count": np.array([count]),
            }
            outputs.slots[0] = self._selection.run(None, feeds)[0]
        feeds = {"features": features, "slots": outputs.slots}
        outputs.embeddings[...], outputs.total[...] = self._run_stage(1, feeds)

    @abstractmethod
    def _run_stage(self, stage: int, feeds: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        """The stage's outputs in the graph's order. They last until its next run."""
