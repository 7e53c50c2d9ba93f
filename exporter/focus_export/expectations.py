"""What the source model gives on sample images, kept so that the model itself can go."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from focus_export import reference
from focus_export.families.base import Family
from focus_export.samples import scene
from focus_runtime.images import read_image
from focus_runtime.manifest import Recipe
from focus_runtime.selection import kept_count

log = logging.getLogger(__name__)

# Relative noise like each precision's rounding, to find selections that hang on it.
ROUNDING = {"full": 1e-6, "half": 2**-9}


@dataclass(frozen=True)
class Sample:
    image: Image.Image
    every_tile: bool  # otherwise the first and the last, which is enough to cover a batch


@dataclass(frozen=True)
class Expected:
    """What transformers' processor and the plain statement of the method give for one sample."""

    image: Image.Image
    levels: np.ndarray  # the processor's tiles as uint8 [tiles, side, side, 3]
    chosen: list[int]  # the tiles that the fields below are for
    importance: np.ndarray
    keep: np.ndarray
    shaken: dict[str, np.ndarray]  # `keep` again, under each kind of ROUNDING
    masked: np.ndarray
    stock: np.ndarray

    def slots(self, count: int, has_cls: bool) -> np.ndarray:
        slots = np.full((len(self.keep), min(count + has_cls, self.keep.shape[1])), -1, np.int32)
        for row, keep in zip(slots, self.keep, strict=True):
            row[: keep.sum()] = np.flatnonzero(keep)
        return slots


def read_samples(paths: Sequence[Path], *, every_tile: bool) -> list[Sample]:
    return [Sample(read_image(path), every_tile) for path in paths]


def built_in_sample() -> Sample:
    return Sample(scene(), every_tile=False)


def expect(family: Family, model: Any, processor: Any, recipe: Recipe, sample: Sample) -> Expected:
    def tiles(**options: bool) -> np.ndarray:
        values = np.asarray(processor(images=[sample.image], **options)["pixel_values"])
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
        x[0].double() * (1 + noise * torch.randn(x[0].shape, generator=random, dtype=torch.float64))
        for x in (tile.importance, tile.features)
    )
    picks = reference.select(importance, features, count)
    return reference.keep_mask(picks, len(importance), has_cls).numpy()


def expect_all(
    family: Family, model: Any, processor: Any, recipe: Recipe, samples: Sequence[Sample]
) -> list[Expected]:
    expectations = []
    for number, sample in enumerate(samples, 1):
        log.info("Running the source model on image %d of %d", number, len(samples))
        expectations.append(expect(family, model, processor, recipe, sample))
    return expectations
