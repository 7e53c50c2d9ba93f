"""What is tuned for a decoder: how many heads are shifted, and how far."""

import time
from collections.abc import Sequence
from typing import Any

from focus_calibration.calibrate import MAX_IMAGES, STRENGTH
from focus_calibration.coco import Photo, photos_with_boxes
from focus_calibration.evaluation.decoder_answerer import DecoderAnswerer
from focus_calibration.records import Recorder, join
from focus_calibration.tuning import candidates
from focus_calibration.tuning.tune import Data, Tunable, Tuner
from focus_calibration.uvc import fit_scales
from focus_runtime import Decoder
from focus_runtime.bundle import Bundle, ScaleName, Uvc

CALIBRATING = 0.25  # the most of the budget that it takes


def tunable_decoder(
    tuner: Tuner,
    engine: Decoder,
    heads: Sequence[int] | None = None,
    strengths: Sequence[float] | None = None,
    **sampling: Any,
) -> Tunable[Uvc]:
    """From the engine's bundle. With none, it calibrates on images that are not held out."""
    manifest = engine.manifest
    own = engine.uvc or _calibrate(tuner, engine, max(heads or candidates.HEADS))

    def bundle(uvc: Uvc, data: Data) -> Bundle:
        return Bundle(family=manifest.family, source=manifest.source, data=data, uvc=uvc)

    return Tunable(
        DecoderAnswerer(engine, **sampling), candidates.shifts(own, heads, strengths), bundle
    )


def _calibrate(tuner: Tuner, engine: Decoder, heads: int) -> Uvc:
    boxed = photos_with_boxes(tuner.searched)
    scales: list[ScaleName] = ["global", "instance"] if boxed else ["global"]
    photos = (boxed or [*map(Photo, tuner.searched)])[:MAX_IMAGES]
    store = tuner.out.with_name(f"{tuner.out.name}.records")
    # Saved answers are of the shifts from the saved records, so a resumed search adds no more.
    share = 0 if tuner.journal.exists() and store.exists() else CALIBRATING
    end = time.monotonic() + share * (tuner.deadline - time.monotonic())
    found, _ = Recorder(engine, scales, "blur", tuner.seed, store).collect(
        photos, lambda: time.monotonic() > end
    )
    return Uvc(STRENGTH, fit_scales(join(found, scales), engine.manifest.shapes.shift, heads))
