"""Compare an engine with its source model. The two are never in memory together."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from focus_export import reference
from focus_export.checkpoint import Checkpoint
from focus_export.families.base import Family
from focus_export.samples import scene
from focus_runtime import Engine, MismatchError, load
from focus_runtime.comparison import Distance, agreement, bounds, distance
from focus_runtime.folder import open_folder
from focus_runtime.images import read_image
from focus_runtime.manifest import Recipe, Shapes
from focus_runtime.selection import keep_from_slots, kept_count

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


@dataclass(frozen=True)
class Report:
    backend: str
    images: int
    tiles: int
    pixel_error: int  # in levels of 255
    agreement: float  # of the kept tokens, over all tiles
    tied_tiles: int  # where rounding alone changes the source model's own selection
    importance: Distance
    masked: Distance  # under the source model's mask
    unmasked: Distance  # ratio 0 against stock transformers
    failures: list[str]
    passed: bool

    def __str__(self) -> str:
        ties = f" ({self.tied_tiles} tiles of near-ties are not judged)" * bool(self.tied_tiles)
        rows = {
            "checked": f"{self.tiles} tiles of {self.images} image(s) on {self.backend}",
            "pixels": f"within {self.pixel_error} of 255",
            "selection": f"{self.agreement:.2%} of the kept tokens agree{ties}",
            "importance": self.importance,
            "one mask": self.masked,
            "ratio 0": self.unmasked,
            "verdict": f"FAILED: {', '.join(self.failures)}" if self.failures else "passed",
        }
        return "\n".join(f"{name:14} {value}" for name, value in rows.items())

    def require_pass(self) -> None:
        if self.failures:
            raise MismatchError(f"The engine does not match its source model.\n{self}")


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


def compare(engine: Engine, expectations: Sequence[Expected]) -> Report:
    shapes: Shapes = engine.manifest.shapes
    backend = engine.backend
    count = kept_count(engine.manifest.recipe.ratio, shapes.tokens)
    limits, kind = bounds(backend.precision), "full" if backend.precision == "fp32" else "half"
    pixel_error, keeps = 0, []
    distances: dict[str, list[Distance]] = {"importance": [], "one mask": [], "ratio 0": []}
    for number, expected in enumerate(expectations, 1):
        log.info("Running the engine on image %d of %d", number, len(expectations))
        pixels = engine.prepare(expected.image).pixels
        if pixels.shape != expected.levels.shape:
            raise MismatchError(
                f"The engine cuts an image into {list(pixels.shape)}, and the checkpoint's image "
                f"processor into {list(expected.levels.shape)}."
            )
        pixel_error = max(pixel_error, int(np.abs(pixels.astype(np.int16) - expected.levels).max()))
        pixels = pixels[expected.chosen]
        own = backend.run(pixels, count)
        keeps.append(keep_from_slots(own.slots, shapes.tokens))
        same_mask = np.array_equal(keeps[-1], expected.keep)
        masked = own if same_mask else backend.run(pixels, expected.slots(count, shapes.has_cls))
        unmasked = backend.run(pixels, shapes.tokens)
        distances["importance"].append(distance(own.importance, expected.importance))
        distances["one mask"].append(distance(masked.embeddings, expected.masked))
        distances["ratio 0"].append(distance(unmasked.embeddings, expected.stock))

    keep = np.concatenate(keeps)
    wanted = np.concatenate([expected.keep for expected in expectations])
    shaken = np.concatenate([expected.shaken[kind] for expected in expectations])
    firm = np.array(
        [agreement(a, b) >= limits.agreement for a, b in zip(shaken, wanted, strict=True)]
    )
    worst = {name: Distance.worst(found) for name, found in distances.items()}
    checks = {
        "pixels": pixel_error <= 1,
        "selection": not firm.any() or agreement(keep[firm], wanted[firm]) >= limits.agreement,
        **{name: limits.admit(found) for name, found in worst.items()},
    }
    return Report(
        backend.description,
        len(expectations),
        len(keep),
        pixel_error,
        agreement(keep, wanted),
        int((~firm).sum()),
        worst["importance"],
        worst["one mask"],
        worst["ratio 0"],
        failures=[name for name, passed in checks.items() if not passed],
        passed=all(checks.values()),
    )


def expect_all(
    family: Family, model: Any, processor: Any, recipe: Recipe, samples: Sequence[Sample]
) -> list[Expected]:
    expectations = []
    for number, sample in enumerate(samples, 1):
        log.info("Running the source model on image %d of %d", number, len(samples))
        expectations.append(expect(family, model, processor, recipe, sample))
    return expectations


def verify(
    folder: Path, images: Sequence[Path] = (), *, model: str | None = None, backend: str = "auto"
) -> Report:
    """Check every tile of `images`, or a drawn image if there are none."""
    manifest = open_folder(folder).manifest
    samples = read_samples(images, every_tile=True) or [built_in_sample()]
    checkpoint = Checkpoint.of(manifest, model)
    encoder, source = checkpoint.load_encoder()
    checkpoint.check_is(manifest.source, source.fingerprint)
    processor = checkpoint.image_processor(manifest.most_tiles)
    expectations = expect_all(checkpoint.family, encoder, processor, manifest.recipe, samples)
    del encoder
    gc.collect()
    return compare(load(folder, backend), expectations)
