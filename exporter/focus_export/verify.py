"""Compare an encoder with its source model. The two are never in memory together."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from focus_export.expectations import Expectations, built_in_sample, read_samples
from focus_export.opening import source_of
from focus_export.reports import Verdict
from focus_export.repository import check_same
from focus_runtime import Encoder, MismatchError, load
from focus_runtime.comparison import Distance, agreement, bounds, distance
from focus_runtime.folder import open_folder
from focus_runtime.manifest import EncoderManifest
from focus_runtime.masking import UNMASKED, Masking

log = logging.getLogger(__name__)

# A tile's selection is judged if rounding alone takes at most this share of the room in the bound.
TIE_SHARE = 1 / 3

Masks = tuple[np.ndarray, ...]  # a tile's: the engine's, the source's, and the source's shaken


@dataclass(frozen=True)
class Report(Verdict):
    backend: str
    images: int
    tiles: int
    pixel_error: int  # in levels of 255
    agreement: float  # of the kept tokens, over all tiles
    tied_tiles: int  # where rounding alone changes the source model's own selection
    importance: Distance
    masked: Distance  # under the source model's mask
    unmasked: Distance  # ratio 0 against stock transformers

    def rows(self) -> dict[str, object]:
        ties = f" ({self.tied_tiles} tiles of near-ties are not judged)" * bool(self.tied_tiles)
        return {
            "checked": f"{self.tiles} tiles of {self.images} image(s) on {self.backend}",
            "pixels": f"within {self.pixel_error} of 255",
            "selection": f"{self.agreement:.2%} of the kept tokens agree{ties}",
            "importance": self.importance,
            "one mask": self.masked,
            "ratio 0": self.unmasked,
        }


def compare(engine: Encoder, expectations: Expectations) -> Report:
    backend, masking = engine.backend, Masking.checked_by(engine.manifest.recipe)
    limits, kind = bounds(backend.precision), "full" if backend.precision == "fp32" else "half"
    pixel_error, masks = 0, list[Masks]()
    distances: dict[str, list[Distance]] = {"importance": [], "one mask": [], "ratio 0": []}
    for number, expected in enumerate(expectations, 1):
        log.info("Running the engine on image %d of %d", number, len(expectations))
        tiles, levels = engine.prepare(expected.image), expected.levels.pixels
        if tiles.pixels.shape != levels.shape:
            raise MismatchError(
                f"The engine cuts an image into {list(tiles.pixels.shape)}, and the checkpoint's "
                f"image processor into {list(levels.shape)}."
            )
        pixel_error = max(pixel_error, int(np.abs(tiles.pixels.astype(np.int16) - levels).max()))
        tiles = tiles[expected.chosen]
        own = backend.run(tiles, masking)
        masks += zip(own.keep, expected.keep, expected.shaken[kind], strict=True)
        same_mask = np.array_equal(own.keep, expected.keep)
        masked = own if same_mask else backend.run(tiles, masking, expected.keep)
        unmasked = backend.run(tiles, UNMASKED)
        distances["importance"].append(distance(own.importance, expected.importance))
        distances["one mask"].append(distance(masked.embeddings, expected.masked))
        distances["ratio 0"].append(distance(unmasked.embeddings, expected.stock))

    def agreeing(tiles: Sequence[Masks]) -> float:
        return agreement(*(np.concatenate([tile[n] for tile in tiles]) for n in (0, 1)))

    room = TIE_SHARE * (1 - limits.agreement)
    firm = [tile for tile in masks if 1 - agreement(tile[2], tile[1]) <= room]
    worst = {name: Distance.worst(found) for name, found in distances.items()}
    checks = {
        "pixels": pixel_error <= 1,
        "selection": not firm or agreeing(firm) >= limits.agreement,
        **{name: limits.admit(found) for name, found in worst.items()},
    }
    return Report(
        backend.description,
        len(expectations),
        len(masks),
        pixel_error,
        agreeing(masks),
        len(masks) - len(firm),
        worst["importance"],
        worst["one mask"],
        worst["ratio 0"],
        failures=[name for name, passed in checks.items() if not passed],
        passed=all(checks.values()),
    )


def verify(
    folder: Path,
    images: Sequence[Path] = (),
    *,
    model: str | None = None,
    backend: str = "auto",
    **moved: str | None,
) -> Report:
    """Check every tile of `images`, or a drawn image if there are none."""
    manifest = open_folder(folder, EncoderManifest).manifest
    samples = read_samples(images, every_tile=True) or [built_in_sample()]
    source = source_of(manifest, model, **moved)
    loaded = source.load()
    check_same(manifest.source, loaded.source.fingerprint, source.model)
    processor = source.image_processor(manifest.most_tiles, manifest.max_pixels)
    expectations = Expectations(source, loaded, processor, manifest.recipe, samples)
    del source, loaded
    gc.collect()
    return compare(load(folder, backend), expectations)
