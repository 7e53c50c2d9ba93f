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
from focus_export.samples import scene
from focus_export.sources import EncoderSource, Loaded
from focus_runtime import FocusError
from focus_runtime.images import ImageLike, name_of, read_image
from focus_runtime.manifest import Recipe
from focus_runtime.masking import Masking
from focus_runtime.preprocessing import Tiles

log = logging.getLogger(__name__)

# Relative noise like each precision's rounding, to find selections that hang on it.
ROUNDING = {"full": 1e-5, "half": 2**-9}
SMALL_SIDE = 420  # 30 patches, so that the last windows are partial


@dataclass(frozen=True)
class Sample:
    image: ImageLike
    every_tile: bool  # otherwise the first and the last, or a small copy of an image of any size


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
    levels: Tiles  # the processor's
    chosen: list[int]  # the tiles that the fields below are for
    importance: np.ndarray
    keep: np.ndarray
    shaken: dict[str, np.ndarray]  # `keep` again, selected in fp32 under each kind of ROUNDING
    masked: np.ndarray
    stock: np.ndarray


class Expectations:
    """Runs the source model on each sample. Iterating reads the results back one at a time."""

    def __init__(
        self,
        source: EncoderSource,
        loaded: Loaded,
        processor: Any,
        recipe: Recipe,
        samples: Sequence[Sample],
    ) -> None:
        self._scratch = tempfile.TemporaryDirectory()  # private, and removed with this object
        self._files = [Path(self._scratch.name, str(index)) for index in range(len(samples))]
        for number, (sample, file) in enumerate(zip(samples, self._files, strict=True), 1):
            log.info("Running the source model on image %d of %d", number, len(samples))
            file.write_bytes(pickle.dumps(_expect(source, loaded, processor, recipe, sample)))

    def __len__(self) -> int:
        return len(self._files)

    def __iter__(self) -> Iterator[Expected]:
        return (pickle.loads(file.read_bytes()) for file in self._files)

    def __del__(self) -> None:
        self._scratch.cleanup()


def _expect(
    source: EncoderSource, loaded: Loaded, processor: Any, recipe: Recipe, sample: Sample
) -> Expected:
    image, picture = sample.image, read_image(sample.image)
    if source.geometry.window and not sample.every_tile:
        picture.thumbnail((SMALL_SIDE, SMALL_SIDE))
        image = picture

    def process(**options: bool) -> Any:
        try:
            return processor(images=[picture], return_tensors="pt", **options)
        except ValueError as error:
            name = name_of(sample.image)
            raise FocusError(
                f"The source's own image processor refuses {name}: {error}."
            ) from error

    levels = source.preparation.levels(processor, process(do_rescale=False, do_normalize=False))
    tiles = source.preparation.inputs(process())
    chosen = list(range(len(tiles))) if sample.every_tile else sorted({0, len(tiles) - 1})
    masking = Masking.checked_by(recipe)
    masked = [loaded.masked(tiles[n], recipe, masking) for n in chosen]

    def shaken(tile: reference.Masked, noise: float) -> torch.Tensor:
        random = torch.Generator().manual_seed(0)
        importance, features = (
            x * (1 + noise * torch.randn(x.shape, generator=random))
            for x in (tile.importance, tile.features)
        )
        selected = reference.choose(importance, features, masking, source.geometry.has_cls)
        return reference.settle(selected, importance, masking, source.geometry, levels.grid[1])

    return Expected(
        image,
        levels,
        chosen,
        np.stack([tile.importance for tile in masked]),
        np.stack([tile.keep for tile in masked]),
        {kind: np.stack([shaken(t, noise) for t in masked]) for kind, noise in ROUNDING.items()},
        np.stack([tile.embeddings for tile in masked]),
        np.stack([loaded.stock(tiles[n]) for n in chosen]),
    )
