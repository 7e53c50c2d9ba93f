"""What the source model gives on sample images, kept on disk so that the model itself can go."""

import logging
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from focus_export import reference
from focus_export.families.base import Family
from focus_export.samples import scene
from focus_runtime.images import ImageLike, read_image
from focus_runtime.manifest import Recipe
from focus_runtime.selection import kept_count

log = logging.getLogger(__name__)

# Relative noise like each precision's rounding, to find selections that hang on it.
ROUNDING = {"full": 1e-5, "half": 2**-9}


@dataclass(frozen=True)
class Sample:
    image: ImageLike
    every_tile: bool  # otherwise the first and the last, which is enough to cover a batch


def built_in_sample() -> Sample:
    return Sample(scene(), every_tile=False)


def read_samples(paths: Sequence[Path], *, every_tile: bool) -> list[Sample]:
    for path in paths:
        read_image(path)  # a bad file is refused before any long work
    return [Sample(path, every_tile) for path in paths]


@dataclass(frozen=True)
class Expected:
    """What transformers' processor and the plain statement of the method give for one sample."""

    image: ImageLike
    levels: np.ndarray  # the processor's tiles as uint8 [tiles, side, side, 3]
    chosen: list[int]  # the tiles that the fields below are for
    importance: np.ndarray
    keep: np.ndarray
    shaken: dict[str, np.ndarray]  # `keep` again, selected in fp32 under each kind of ROUNDING
    masked: np.ndarray
    stock: np.ndarray

    def slots(self, count: int, has_cls: bool) -> np.ndarray:
        slots = np.full((len(self.keep), min(count + has_cls, self.keep.shape[1])), -1, np.int32)
        for row, keep in zip(slots, self.keep, strict=True):
            row[: keep.sum()] = np.flatnonzero(keep)
        return slots


class Expectations:
    """Runs the source model on each sample. Iterating reads the results back one at a time."""

    def __init__(
        self, family: Family, model: Any, processor: Any, recipe: Recipe, samples: Sequence[Sample]
    ) -> None:
        self._scratch = tempfile.TemporaryDirectory()  # private, and removed with this object
        self._files = [Path(self._scratch.name, str(index)) for index in range(len(samples))]
        for number, (sample, file) in enumerate(zip(samples, self._files, strict=True), 1):
            log.info("Running the source model on image %d of %d", number, len(samples))
            file.write_bytes(pickle.dumps(_expect(family, model, processor, recipe, sample)))

    def __len__(self) -> int:
        return len(self._files)

    def __iter__(self) -> Iterator[Expected]:
        return (pickle.loads(file.read_bytes()) for file in self._files)

    def __del__(self) -> None:
        self._scratch.cleanup()


def _expect(family: Family, model: Any, processor: Any, recipe: Recipe, sample: Sample) -> Expected:
    picture = read_image(sample.image)

    def tiles(**options: bool) -> np.ndarray:
        values = np.asarray(processor(images=[picture], **options)["pixel_values"])
        return values.reshape(-1, *values.shape[-3:])

    levels = tiles(do_rescale=False, do_normalize=False).transpose(0, 2, 3, 1).astype(np.uint8)
    chosen = list(range(len(levels))) if sample.every_tile else sorted({0, len(levels) - 1})
    vision = model.config.vision_config
    count = kept_count(recipe.ratio, (vision.image_size // vision.patch_size) ** 2 + family.has_cls)
    batches = torch.from_numpy(tiles()[chosen]).float().split(1)
    masked = [reference.encode_masked(family, model, tile, recipe, count) for tile in batches]
    return Expected(
        sample.image,
        levels,
        chosen,
        torch.cat([tile.importance for tile in masked]).numpy(),
        torch.cat([tile.keep for tile in masked]).numpy(),
        {
            kind: np.stack([_shaken(tile, count, family.has_cls, noise) for tile in masked])
            for kind, noise in ROUNDING.items()
        },
        torch.cat([tile.embeddings for tile in masked]).numpy(),
        torch.cat([reference.encode_stock(family, model, tile) for tile in batches]).numpy(),
    )


def _shaken(tile: reference.Masked, count: int, has_cls: bool, noise: float) -> np.ndarray:
    random = torch.Generator().manual_seed(0)
    importance, features = (
        x[0] * (1 + noise * torch.randn(x[0].shape, generator=random))
        for x in (tile.importance, tile.features)
    )
    picks = reference.select(importance, features, count)
    return reference.keep_mask(picks, len(importance), has_cls).numpy()
