"""The encoder pipeline's one interface over every backend."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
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
        return self.run_each(tiles, [masking], selected, on_device=on_device)[0]

    def run_each(
        self,
        tiles: Tiles,
        maskings: Sequence[Masking],
        selected: np.ndarray | None = None,
        *,
        on_device: bool = False,
    ) -> list[Outputs]:
        """The same tiles under several maskings, between which a backend may share stage 1."""
        number, tokens = len(tiles.pixels), self.shapes.tokens_for(tiles.grid)
        masks = [_given_mask(masking, selected, number, tokens) for masking in maskings]
        results = [self._blank_outputs(number, tokens, on_device) for _ in maskings]
        with self._lock:
            self._ended("preprocessing")
            for start in range(0, number, self.max_batch):
                batch = slice(start, start + self.max_batch)
                size, images = len(tiles.pixels[batch]), image_feeds(self.shapes, tiles[batch])
                for masking, mask, outputs in zip(maskings, masks, results, strict=True):
                    feeds = images | masking_feeds(masking, size, tokens)
                    if mask is not None:
                        feeds["slots"] = slots_from_keep(mask[batch])
                    elif masking.strategy != "dpp":
                        feeds["stand_in"] = stand_in_features(
                            masking, size, tokens, has_cls=self.shapes.has_cls
                        )
                    images |= self._fill(
                        feeds, masking.count(tokens) if mask is None else None, outputs[batch]
                    )
                    self._ended("stage 2")
        if not all(np.isfinite(x.total).all() and np.isfinite(x.importance).all() for x in results):
            raise MismatchError(
                f"The encoder's result is not finite in {self.precision}. Export with --images "
                "naming a folder that has such an image, or with --precision fp32."
            )
        return results

    def _blank_outputs(self, tiles: int, tokens: int, on_device: bool) -> Outputs:
        shape = (tiles, self.shapes.outputs_for(tokens), self.shapes.output_width)
        return Outputs(
            np.empty((tiles, tokens), np.float32),
            np.empty((tiles, tokens), bool),
            self._device_array(shape) if on_device else np.empty(shape, np.float32),
            np.empty(tiles, np.float32),
        )

    def _fill(self, feeds: Feeds, count: int | None, outputs: Outputs) -> Feeds:
        wanted = dict(vars(outputs))
        if "keep" not in self.ports[1].outputs:  # format 1
            kept = count + self.shapes.has_cls if count else feeds["slots"].shape[1]
            wanted["slots"] = np.empty((len(wanted.pop("keep")), kept), np.int32)
        reusable = self._run_batch(feeds, count, wanted)
        if "slots" in wanted:
            outputs.keep[...] = keep_from_slots(wanted["slots"], self.shapes.tokens)
        return reusable or {}

    @abstractmethod
    def _run_batch(self, feeds: Feeds, count: int | None, wanted: dict[str, Any]) -> Feeds | None:
        """Fill the `wanted` tensors for at most `max_batch` tiles.

        Select `count` tokens, from `stand_in` if it is fed. With no `count`, `slots` is fed.
        What is returned is fed as well to the next run, if that is of the same tiles.
        """

    def _device_array(self, shape: tuple[int, ...]) -> Any:
        raise FocusError(f"on_device needs a GPU backend, and this engine runs on {self.name}.")


def _given_mask(
    masking: Masking, selected: np.ndarray | None, tiles: int, tokens: int
) -> np.ndarray | None:
    """None if there is a selection to make."""
    if selected is None and masking.count(tokens) == tokens:
        selected = np.ones((tiles, tokens), bool)
    if selected is not None and not (selected ^ masking.invert).any(axis=1).all():
        raise FocusError("This mask leaves a tile with no token to attend to.")
    return selected
