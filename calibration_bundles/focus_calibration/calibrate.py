"""Make a decoder's bundle, from images or from records that were made elsewhere."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from focus_calibration.auc_map import draw_auc_map
from focus_calibration.coco import Photo, annotated_photos
from focus_calibration.degradation import Degradation
from focus_calibration.outputs import check_bundle_output, file_name
from focus_calibration.records import Recorder, discard, join
from focus_calibration.uvc import Paired, fit_scales
from focus_runtime import FocusError, load
from focus_runtime.arrays import read_array
from focus_runtime.bundle import Bundle, ScaleName, Uvc, check_strength, write_bundle
from focus_runtime.decoding.unmasking import check_whole
from focus_runtime.files import replacing
from focus_runtime.folder import manifest_of, record
from focus_runtime.images import list_images
from focus_runtime.manifest import DecoderManifest

log = logging.getLogger(__name__)

# The defaults of the method's published code, for POPE; and the paper's number of images.
HEADS, STRENGTH, MAX_IMAGES = 32, 20.0, 500
MAP_SUFFIX = ".auc.png"
LARGEST = 1e12  # whose square fp32 can still sum


def calibrate_on_images(
    folder: Path,
    images: Path,
    out: Path,
    *,
    annotations: Path | None = None,
    scales: Sequence[ScaleName] | None = None,
    degradation: Degradation = "blur",
    max_images: int = MAX_IMAGES,
    seed: int = 0,
    heads: int | None = None,
    strength: float = STRENGTH,
    records: Path | None = None,
    backend: str = "auto",
) -> Bundle:
    """Run again after an interruption, it carries on. `records` keeps its measurements for good."""
    fit = _Fit(folder, out, heads, strength)
    check_whole("seed", seed, 0)
    scales = tuple(scales or (("global", "instance") if annotations else ("global",)))
    if "instance" in scales and not annotations:
        raise FocusError("The instance scale needs boxes. Give --annotations, or --scale global.")
    if fit.manifest.image_tokenizer is None:
        raise FocusError(
            f"{folder} has no image tokenizer, so it calibrates only from --clean records."
        )
    paths = [path for path in list_images(images) if not path.name.endswith(MAP_SUFFIX)]
    photos = annotated_photos(annotations, images, paths) if annotations else [*map(Photo, paths)]
    order = np.random.default_rng(seed).permutation(len(photos))[:max_images]
    if len(order) < 2:
        raise FocusError("Ranking needs 2 images, and a sound bundle some hundreds.")
    log.info("Using %d of the %d images in %s", len(order), len(paths), images)

    store = records or out.with_name(f".{out.name}.records")
    log.info("Records go to %s, so the same command carries on after an interruption", store)
    recorder = Recorder(load(folder, backend), scales, degradation, seed, store)
    found, digests = recorder.collect([photos[n] for n in order])
    del recorder  # the engine goes before the records are joined
    paired = join(found, scales)
    data: dict[str, str | int] = {
        "images": len(found),
        "left out": len(order) - len(found),
        "folder": file_name(images),
        "checksum": hashlib.sha256("".join(digests).encode()).hexdigest()[:16],
        **({"annotations": file_name(annotations)} if annotations else {}),
        "degradation": degradation,
        "seed": seed,
    }
    bundle = fit.write(paired, data)
    if records is None:
        discard(store)
    return bundle


def calibrate_on_records(
    folder: Path,
    clean: Path,
    degraded: Mapping[ScaleName, Path],
    out: Path,
    *,
    heads: int | None = None,
    strength: float = STRENGTH,
) -> Bundle:
    """From `.npy` files of `[samples, layers, heads * head size]`, paired row by row."""
    fit = _Fit(folder, out, heads, strength)
    if not degraded:
        raise FocusError(
            "--clean needs records to compare with. Give --global, --instance or both."
        )
    base = _read_records(clean, fit.manifest)
    arrays = {name: _read_records(path, fit.manifest) for name, path in degraded.items()}
    for name, array in arrays.items():
        if len(array) != len(base):
            raise FocusError(
                f"{clean} has {len(base)} records and {degraded[name]} has {len(array)}, so they "
                "are not pairs. Record both from the same images."
            )
    files = {"clean": clean} | {str(name): path for name, path in degraded.items()}
    data: dict[str, str | int] = {
        name: f"{file_name(path)} ({record(path).sha256[:16]})" for name, path in files.items()
    }
    # The files name no images. One image's rows are adjacent, and the folds are the two halves.
    return fit.write(Paired(base, arrays, np.arange(len(base))), data)


def map_path(bundle: Path) -> Path:
    return bundle.with_name(bundle.name + MAP_SUFFIX)


class _Fit:
    """The last step. Its arguments are checked first, as hours of work may come before it."""

    def __init__(self, folder: Path, out: Path, heads: int | None, strength: float) -> None:
        self.manifest = manifest_of(folder, DecoderManifest)
        total = self.manifest.shapes.layers * self.manifest.shapes.heads
        self._heads = min(HEADS, total) if heads is None else heads
        if not 0 < self._heads <= total:
            raise FocusError(f"--heads is 1 to {total} for this decoder, not {heads}.")
        self._strength, self._out = float(check_strength(strength)), out
        check_bundle_output(out)

    def write(self, paired: Paired, data: dict[str, str | int]) -> Bundle:
        manifest = self.manifest
        uvc = Uvc(self._strength, fit_scales(paired, manifest.shapes.shift, self._heads))
        bundle = Bundle(family=manifest.family, source=manifest.source, data=data, uvc=uvc)
        write_bundle(self._out, bundle)
        with replacing(map_path(self._out)) as partial:
            draw_auc_map(uvc).save(partial, "PNG")
        for doubt in uvc.doubts():
            log.warning("%s", doubt)
        return bundle


def _read_records(path: Path, manifest: DecoderManifest) -> np.ndarray:
    layers, heads, size = manifest.shapes.shift
    array = read_array(path)
    if array.dtype.kind != "f" or array.shape[1:] not in (
        (layers, heads * size),
        (layers, heads, size),
    ):
        raise FocusError(
            f"{path} holds {array.dtype} {list(array.shape)}, and this decoder's records are "
            f"floats [samples, {layers}, {heads * size}]."
        )
    records = np.asarray(array, np.float32)
    if not all(np.abs(row).max() < LARGEST for row in records):
        raise FocusError(
            f"{path} holds values that are not finite, or too large to be activations."
        )
    return records
