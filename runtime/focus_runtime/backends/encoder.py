"""The encoder pipeline's one interface over every backend."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from focus_runtime.backends.base import Backend
from focus_runtime.backends.stages import (
    Feeds,
    image_feeds,
    masking_feeds,
    stage_ports,
    stand_in_features,
)
from focus_runtime.errors import FocusError, MismatchError
from focus_runtime.manifest import EncoderManifest
from focus_runtime.masking import Masking
from focus_runtime.preprocessing import Tiles
from focus_runtime.selection import keep_from_slots, slots_from_keep


@dataclass(frozen=True)
class Outputs:
    """Arrays with a row per tile, which a backend fills."""

    importance: np.ndarray  # [tiles, tokens]
    keep: np.ndarray  # bool [tiles, tokens]
    embeddings: Any  # [tiles, output tokens, output width], on the host or the device
    total: np.ndarray  # [tiles]: the sum of the embeddings

    def __getitem__(self, tiles: slice) -> "Outputs":
        return Outputs(*(array[tiles] for array in vars(self).values()))


class EncoderBackend(Backend, ABC):
    def __init__(
        self, manifest: EncoderManifest, library: str, device: str, precision: str, max_batch: int
    ) -> None:
        super().__init__(manifest, library, device, precision, max_batch)
        self.shapes, self.recipe = manifest.shapes, manifest.recipe
        self.ports = stage_ports(self.shapes, self.recipe, manifest.format_version)

    def run(
        self,
        tiles: Tiles,
        masking: Masking,
        selected: np.ndarray | None = None,
        *,
        on_device: bool = False,
    ) -> Outputs:
        """Encode any number of tiles. `selected`, bool `[tiles, tokens]`, replaces selection."""
        shapes, number = self.shapes, len(tiles.pixels)
        tokens = shapes.tokens_for(tiles.grid)
        if selected is None and masking.count(tokens) == tokens:
            selected = np.ones((number, tokens), bool)
        if selected is not None and not (selected ^ masking.invert).any(axis=1).all():
            raise FocusError("This mask leaves a tile with no token to attend to.")
        shape = (number, shapes.outputs_for(tokens), shapes.output_width)
        outputs = Outputs(
            np.empty((number, tokens), np.float32),
            np.empty((number, tokens), bool),
            self._device_array(shape) if on_device else np.empty(shape, np.float32),
            np.empty(number, np.float32),
        )
        count = masking.count(tokens) if selected is None else None
        with self._lock:
            self._ended("preprocessing")
            for start in range(0, number, self.max_batch):
                batch = slice(start, start + self.max_batch)
                size = len(tiles.pixels[batch])
                feeds = image_feeds(shapes, tiles[batch]) | masking_feeds(masking, size, tokens)
                if selected is not None:
                    feeds["slots"] = slots_from_keep(selected[batch])
                elif masking.strategy != "dpp":
                    feeds["stand_in"] = stand_in_features(
                        masking, size, tokens, has_cls=shapes.has_cls
                    )
                self._fill(feeds, count, outputs[batch])
                self._ended("stage 2")
        if not (np.isfinite(outputs.total).all() and np.isfinite(outputs.importance).all()):
            raise MismatchError(
                f"The encoder's result is not finite in {self.precision}. Export with --images "
                "naming a folder that has such an image, or with --precision fp32."
            )
        return outputs

    def _fill(self, feeds: Feeds, count: int | None, outputs: Outputs) -> None:
        wanted = dict(vars(outputs))
        if "keep" not in self.ports[1].outputs:  # format 1
            kept = count + self.shapes.has_cls if count else feeds["slots"].shape[1]
            wanted["slots"] = np.empty((len(wanted.pop("keep")), kept), np.int32)
        self._run_batch(feeds, count, wanted)
        if "slots" in wanted:
            outputs.keep[...] = keep_from_slots(wanted["slots"], self.shapes.tokens)

    @abstractmethod
    def _run_batch(self, feeds: Feeds, count: int | None, wanted: dict[str, Any]) -> None:
        """Fill the `wanted` tensors for at most `max_batch` tiles.

        Select `count` tokens, from `stand_in` if it is fed. With no `count`, `slots` is fed.
        """

    def _device_array(self, shape: tuple[int, ...]) -> Any:
        raise FocusError(f"on_device needs a GPU backend, and this engine runs on {self.name}.")
