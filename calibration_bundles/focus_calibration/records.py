"""Run the engine on clean and degraded images, keeping each image's records as they are made."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from tqdm import tqdm

from focus_calibration.coco import Photo
from focus_calibration.degradation import Degradation, degraded, inside
from focus_calibration.uvc import Paired
from focus_runtime import Decoder, FocusError, ImageError
from focus_runtime.bundle import ScaleName
from focus_runtime.files import replacing
from focus_runtime.folder import record
from focus_runtime.images import read_image

log = logging.getLogger(__name__)

QUESTION = "What is the object in the image?"
MASKS = 2
SUFFIX = ".records.npz"

Records = dict[str, np.ndarray]  # "clean" and each scale: [objects, layers, heads * head size]


@dataclass(frozen=True)
class Recorder:
    engine: Decoder
    scales: Sequence[ScaleName]
    degradation: Degradation
    seed: int
    folder: Path

    def collect(
        self, photos: Sequence[Photo], is_late: Callable[[], bool] = lambda: False
    ) -> tuple[list[Records], list[str]]:
        """The records and the checksum of each photo that can be used. One that cannot is left
        out of every scale, so the records stay paired."""
        self.folder.mkdir(parents=True, exist_ok=True)
        records: list[Records] = []
        digests, resumed = [], 0
        for photo in tqdm(photos, "Recording activations", unit="image"):
            try:
                digest = record(photo.path).sha256
            except OSError as error:
                log.warning("Left out: cannot read %s: %s.", photo.path, error.strerror)
                continue
            file = self._file(photo, digest)
            resumed += (found := _load(file)) is not None
            if found is None:
                if len(records) > 1 and is_late():
                    break
                try:
                    found = self._measure(photo, digest)
                except ImageError as error:
                    log.warning("Left out: %s", error)
                    continue
                with replacing(file) as partial, partial.open("wb") as stream:
                    np.savez(stream, allow_pickle=False, **found)
            records.append(found)
            digests.append(digest)
        if resumed:
            log.info("Resumed: the records of %d images were in %s", resumed, self.folder)
        return records, digests

    def _file(self, photo: Photo, digest: str) -> Path:
        """Named for all that the records depend on, so that stale ones are never taken."""
        engine = self.engine.manifest.to_json(), self.engine.backend.description
        key = engine, digest, photo.objects, photo.size, self.scales, self.degradation, self.seed
        return self.folder / (hashlib.sha256(repr(key).encode()).hexdigest()[:32] + SUFFIX)

    def _measure(self, photo: Photo, digest: str) -> Records:
        engine, image = self.engine, read_image(photo.path)
        steps = engine.preprocessing
        try:
            boxes = {
                name: inside(image, found, photo.size, steps)
                for name, found in photo.objects.items()
            }
        except ImageError as error:
            raise ImageError(f"Cannot use {photo.path}: {error}.") from error
        names = [name for name in boxes if boxes[name].any()] if boxes else [""]
        if not names:
            raise ImageError(f"No object of {photo.path} lies in the crop that the model sees.")
        clean = engine.prepare(image)
        random = np.random.default_rng([self.seed, int(digest, 16)])
        spoiled = degraded(image, steps, self.degradation, random)

        codes = {"clean": [engine.codes(clean)] * len(names)}
        if "global" in self.scales:
            codes["global"] = [engine.codes(spoiled)] * len(names)
        if "instance" in self.scales:
            codes["instance"] = [engine.codes(np.where(boxes[n], spoiled, clean)) for n in names]
        sequences = [
            engine.prompter.sequence(grid, QUESTION, MASKS, name)
            for grids in codes.values()
            for grid, name in zip(grids, names, strict=True)
        ]
        return dict(zip(codes, np.split(engine.activations(sequences), len(codes)), strict=True))


def join(found: Sequence[Records], scales: Sequence[ScaleName]) -> Paired:
    """Empties `found` as it goes, as records take gigabytes."""
    if len(found) < 2:
        raise FocusError(f"Only {len(found)} of the images can be used, and ranking needs 2.")
    numbers = np.repeat(np.arange(len(found)), [len(each["clean"]) for each in found])
    joined = {key: np.concatenate([each.pop(key) for each in found]) for key in ("clean", *scales)}
    return Paired(joined["clean"], {name: joined[name] for name in scales}, numbers)


def discard(folder: Path) -> None:
    """Remove the records, and the folder unless it holds anything else."""
    for file in folder.glob(f"*{SUFFIX}*"):
        file.unlink()
    with suppress(OSError):
        folder.rmdir()


def _load(file: Path) -> Records | None:
    try:
        with np.load(file) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, BadZipFile):  # absent, or cut short by a power failure
        return None
