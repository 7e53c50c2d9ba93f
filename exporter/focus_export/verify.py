"""Compare an encoder with its source model. The two are never in memory together."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from focus_export.checkpoint import Checkpoint
from focus_export.expectations import Expectations, built_in_sample, read_samples
from focus_export.reports import Verdict
from focus_runtime import Encoder, MismatchError, load
from focus_runtime.comparison import Distance, agreement, bounds, distance
from focus_runtime.folder import open_folder
from focus_runtime.manifest import EncoderManifest
from focus_runtime.selection import keep_from_slots, kept_count

log = logging.getLogger(__name__)

# A tile's selection is judged if rounding alone takes at most this share of the room in the bound.
TIE_SHARE = 1 / 3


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
    shapes = engine.manifest.shapes
    backend = engine.backend
    count = kept_count(engine.manifest.recipe.ratio, shapes.tokens)
    limits, kind = bounds(backend.precision), "full" if backend.precision == "fp32" else "half"
    pixel_error, masks = 0, []  # per tile: the engine's, the source's, and the source's shaken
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
        selected = keep_from_slots(own.slots, shapes.tokens)
        masks.append([selected, expected.keep, expected.shaken[kind]])
        same_mask = np.array_equal(selected, expected.keep)
        masked = own if same_mask else backend.run(pixels, expected.slots(count, shapes.has_cls))
        unmasked = backend.run(pixels, shapes.tokens)
        distances["importance"].append(distance(own.importance, expected.importance))
        distances["one mask"].append(distance(masked.embeddings, expected.masked))
        distances["ratio 0"].append(distance(unmasked.embeddings, expected.stock))

    keep, wanted, shaken = np.concatenate(masks, axis=1)
    moved = 1 - np.array([agreement(a, b) for a, b in zip(shaken, wanted, strict=True)])
    firm = moved <= TIE_SHARE * (1 - limits.agreement)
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


def verify(
    folder: Path, images: Sequence[Path] = (), *, model: str | None = None, backend: str = "auto"
) -> Report:
    """Check every tile of `images`, or a drawn image if there are none."""
    manifest = open_folder(folder, EncoderManifest).manifest
    samples = read_samples(images, every_tile=True) or [built_in_sample()]
    checkpoint = Checkpoint.of(manifest, model)
    encoder, source = checkpoint.load_encoder()
    checkpoint.check_is(manifest.source, source.fingerprint)
    processor = checkpoint.image_processor(manifest.most_tiles)
    expectations = Expectations(checkpoint.family, encoder, processor, manifest.recipe, samples)
    del encoder
    gc.collect()
    return compare(load(folder, backend), expectations)
