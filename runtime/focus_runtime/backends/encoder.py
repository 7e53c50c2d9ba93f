"""The encoder pipeline's one interface over every backend."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from focus_runtime.backends.base import Backend
from focus_runtime.errors import FocusError, MismatchError
from focus_runtime.manifest import EncoderManifest
from focus_runtime.selection import all_slots


@dataclass(frozen=True)
class Outputs:
    """Arrays with a row per tile, which a backend fills."""

    importance: np.ndarray  # [tiles, tokens]
    slots: np.ndarray  # int32 [tiles, kept]
    embeddings: Any  # [tiles, output tokens, output width], on the host or the device
    total: np.ndarray  # [tiles]: the sum of the embeddings

    def __getitem__(self, tiles: slice) -> "Outputs":
        return Outputs(*(array[tiles] for array in vars(self).values()))


class EncoderBackend(Backend, ABC):
    def __init__(
        self, manifest: EncoderManifest, library: str, device: str, precision: str, max_batch: int
    ) -> None:
        super().__init__(library, device, precision, max_batch)
        self.shapes = manifest.shapes

    def run(
        self, pixels: np.ndarray, kept: int | np.ndarray, *, on_device: bool = False
    ) -> Outputs:
        """Encode any number of tiles. `kept` is how many tokens to select, or the slots to use."""
        tiles, shapes = len(pixels), self.shapes
        if isinstance(kept, np.ndarray):
            count, slots = None, np.array(kept, np.int32, order="C")
        elif kept == shapes.tokens:
            count, slots = None, all_slots(tiles, shapes.tokens)
        else:
            count, slots = kept, np.empty((tiles, kept + shapes.has_cls), np.int32)
        shape = (tiles, shapes.output_tokens, shapes.output_width)
        outputs = Outputs(
            np.empty((tiles, shapes.tokens), np.float32),
            slots,
            self._device_array(shape) if on_device else np.empty(shape, np.float32),
            np.empty(tiles, np.float32),
        )
        pixels = np.ascontiguousarray(pixels)
        with self._lock:
            for start in range(0, tiles, self.max_batch):
                batch = slice(start, start + self.max_batch)
                self._run_batch(pixels[batch], count, outputs[batch])
        if not (np.isfinite(outputs.total).all() and np.isfinite(outputs.importance).all()):
            raise MismatchError(
                f"The encoder's result is not finite in {self.precision}. Export with --images "
                "naming a folder that has such an image, or with --precision fp32."
            )
        return outputs

    @abstractmethod
    def _run_batch(self, pixels: np.ndarray, count: int | None, outputs: Outputs) -> None:
        """Fill `outputs` for at most `max_batch` tiles. With no `count`, its slots are given."""

    def _device_array(self, shape: tuple[int, ...]) -> Any:
        raise FocusError(f"on_device needs a GPU backend, and this engine runs on {self.name}.")
