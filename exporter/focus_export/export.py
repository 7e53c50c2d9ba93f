"""From an encoder's checkpoint or ONNX file to a verified engine folder."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from PIL import Image

from focus_calibration import RECIPES, choose_recipe
from focus_export.checkpoint import Checkpoint
from focus_export.expectations import (
    SMALL_SIDE,
    Expectations,
    Expected,
    Sample,
    built_in_sample,
    read_samples,
)
from focus_export.families import ONNX, get_family
from focus_export.int8 import quantize, split_images
from focus_export.measuring import find_overflows
from focus_export.opening import open_source
from focus_export.output_folder import check_replaceable
from focus_export.prompt_layout import prompt_layout
from focus_export.publishing import Exported, publish
from focus_export.samples import extreme_tiles, images_in, scene
from focus_export.sources import EncoderSource, refusing
from focus_export.staging import CPU_CHUNK, GPU_CHUNK, HALF_TYPES, make_stages, save_graph
from focus_export.targets import choose_lowering
from focus_export.verify import Report, compare
from focus_passes import dpp_graph, loop_over_queries, set_precision
from focus_runtime import FocusError, load
from focus_runtime.bundle import Bundle, read_bundle, write_bundle
from focus_runtime.folder import records, write_manifest
from focus_runtime.images import read_image
from focus_runtime.manifest import (
    BUNDLE,
    SELECTION,
    STAGES,
    EncoderManifest,
    Precision,
    Recipe,
    Shapes,
    Source,
    Strategy,
    Target,
    graph_precision,
)
from focus_runtime.preprocessing import Preprocessing, Tiles, prepare
from focus_runtime.probe import write_probe
from focus_runtime.selection import slots_from_keep

log = logging.getLogger(__name__)

EXTREME_SIDE = 252  # for an encoder of any size


@dataclass(frozen=True)
class _Job:
    source: EncoderSource
    processor: Any
    preprocessing: Preprocessing
    recipe: Recipe
    target: Target
    max_batch: int | None
    samples: Sequence[Sample]
    bundle: Bundle | None
    calibration: Sequence[Path]  # for int8


def export(
    family: str,
    out: Path,
    *,
    model: str | None = None,
    target: Target | None = None,
    precision: Precision | Literal["int8"] | None = None,
    bundle: Path | None = None,
    strategy: Strategy | None = None,
    ratio: float | None = None,
    source_layers: tuple[int, int] | None = None,
    focus_layers: tuple[int, int] | None = None,
    images: Path | None = None,
    max_tiles: int | None = None,
    max_pixels: int | None = None,
    max_batch: int | None = None,
    verify: bool = True,
    **options: str | None,
) -> Exported:
    """Everything that can be refused is refused before any weights are fetched.

    `options` are those of `open_source`.
    """
    check_replaceable(out)
    overflows_fp16 = family != ONNX and get_family(family).overflows_fp16
    lowering = choose_lowering(target, precision, overflows_fp16=overflows_fp16)
    given = read_bundle(bundle) if bundle else None
    if lowering.integers == "int4":
        raise FocusError("int4 is for decoders. An encoder takes --precision int8.")
    calibration, checked = (
        split_images(images) if lowering.integers else ([], images_in(images) if images else [])
    )
    read_samples(calibration, every_tile=False)
    samples = [built_in_sample(), *read_samples(checked, every_tile=False)]
    source = open_source(family, model, None, **options)
    recipe = choose_recipe(
        family,
        source.geometry.depth,
        source.geometry.live_depth,
        base=given.require_recipe() if given else None,
        source_layers=source_layers,
        focus_layers=focus_layers,
        strategy=strategy,
        ratio=ratio,
    )
    if (built_in := RECIPES.get(family)) and built_in.caveat and recipe == built_in.recipe:
        log.warning("%s", built_in.caveat)
    processor = source.image_processor(max_tiles, max_pixels)
    preprocessing = source.preprocessing(processor)
    job = _Job(
        source,
        processor,
        preprocessing,
        recipe,
        lowering.target,
        max_batch,
        samples,
        given,
        calibration,
    )

    def write(precision: Precision, folder: Path) -> Callable[[], Report]:
        with refusing(source.model):
            expectations = _write_folder(job, precision, folder)
        return lambda: compare(load(folder, lowering.backend), expectations)

    return publish(out, lowering, write, verify=verify)


def _write_folder(job: _Job, precision: Precision, folder: Path) -> Expectations:
    log.info("Loading the vision encoder of %s", job.source.model)
    loaded = job.source.load()
    if job.bundle:
        job.bundle.check_source(loaded.source)
    write_bundle(folder / BUNDLE, _bundle_in_use(job, loaded.source))
    expectations = Expectations(job.source, loaded, job.processor, job.recipe, job.samples)
    _write_probe(folder, next(iter(expectations)))

    log.info("Tracing, and applying the passes for target %s", job.target)
    traced, for_gpu = loaded.graph(job.processor), job.target != "cpu"
    shapes = job.source.shapes(traced, job.preprocessing, job.max_batch)
    stages = make_stages(traced, job.source.geometry, shapes, job.recipe, for_gpu=for_gpu)
    quantization = None
    if job.calibration:
        quantization = quantize(stages, shapes, _calibration(job, shapes), folder, for_gpu=for_gpu)
    if half := HALF_TYPES.get(graph_precision(job.target, precision)):
        overflows: list[set[str]] = [set(), set()]  # bf16 has the range of fp32
        if precision == "fp16":
            log.info("Measuring activations, to keep in fp32 what would overflow")
            overflows = find_overflows(stages, shapes, _loud(job, shapes, expectations), folder)
        for stage, overflowing in zip(stages, overflows, strict=True):
            set_precision(stage, half, overflowing)
    for stage, name in zip(stages, STAGES, strict=True):
        if shapes.any_size:
            loop_over_queries(stage, GPU_CHUNK if for_gpu else CPU_CHUNK)
        save_graph(stage, folder / name)
    ir.save(dpp_graph(has_cls=shapes.has_cls), folder / SELECTION)

    manifest = EncoderManifest(
        family=job.source.name,
        source=loaded.source,
        target=job.target,
        precision=precision,
        quantization=quantization,
        recipe=job.recipe,
        preprocessing=job.preprocessing,
        shapes=shapes,
        layout=prompt_layout(job.source, job.processor, job.preprocessing, shapes)
        if isinstance(job.source, Checkpoint)
        else None,
        files=records(folder),
    )
    write_manifest(folder, manifest)
    return expectations


def _bundle_in_use(job: _Job, source: Source) -> Bundle:
    if job.bundle and job.bundle.recipe == job.recipe:
        return job.bundle
    built_in = RECIPES.get(job.source.name)
    origin = "built in" if built_in and job.recipe == built_in.recipe else "given at export"
    return Bundle(family=job.source.name, source=source, data={"recipe": origin}, recipe=job.recipe)


def _write_probe(folder: Path, expected: Expected) -> None:
    write_probe(
        folder,
        pixels=expected.levels.pixels[-1:],
        grid=np.array(expected.levels.grid, np.int32),
        slots=slots_from_keep(expected.keep[-1:]),
        embeddings=expected.masked[-1:],
    )


def _calibration(job: _Job, shapes: Shapes) -> Iterator[Tiles]:
    """A tile from the middle of each image and its last, or a small copy of one of any size."""
    for picture in chain([scene()], map(read_image, job.calibration)):
        if shapes.any_size:
            picture.thumbnail((SMALL_SIDE, SMALL_SIDE))
        tiles = prepare(picture, job.preprocessing, shapes.square_size)
        yield tiles[sorted({len(tiles.pixels) // 2, len(tiles.pixels) - 1})]


def _loud(job: _Job, shapes: Shapes, expectations: Expectations) -> Iterator[Tiles]:
    """The images on which activations are measured."""
    if shapes.any_size:
        for pixels in extreme_tiles(EXTREME_SIDE):
            yield prepare(Image.fromarray(pixels), job.preprocessing, shapes.square_size)
    else:
        yield Tiles(extreme_tiles(shapes.tile_size), (1, 1))
    yield from (expected.levels[expected.chosen] for expected in expectations)
