"""From an encoder's checkpoint to a verified engine folder."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir
from PIL import Image

from focus_calibration import RECIPES, choose_recipe
from focus_export.checkpoint import Checkpoint
from focus_export.expectations import Expectations, Sample, built_in_sample, read_samples
from focus_export.families import DEFAULT_MODELS, get_family
from focus_export.overflow import find_overflows
from focus_export.publishing import Exported, publish
from focus_export.samples import extreme_tiles, images_in
from focus_export.staging import HALF_TYPES, make_stages, save_graph
from focus_export.targets import choose_lowering
from focus_export.tracing import trace
from focus_export.verify import Report, compare
from focus_passes import PassError, dpp_graph, set_precision
from focus_runtime import FocusError, load
from focus_runtime.bundle import Bundle, read_bundle, write_bundle
from focus_runtime.folder import check_replaceable, records, write_manifest
from focus_runtime.manifest import (
    BUNDLE,
    SELECTION,
    STAGES,
    EncoderManifest,
    Precision,
    Recipe,
    Shapes,
    Source,
    Target,
    graph_precision,
)
from focus_runtime.preprocessing import Preprocessing
from focus_runtime.probe import write_probe
from focus_runtime.selection import kept_count

log = logging.getLogger(__name__)

DEFAULT_BATCH = 8


@dataclass(frozen=True)
class _Job:
    checkpoint: Checkpoint
    processor: Any
    preprocessing: Preprocessing
    recipe: Recipe
    target: Target
    max_batch: int
    samples: Sequence[Sample]
    bundle: Bundle | None


def export(
    family: str,
    out: Path,
    *,
    model: str | None = None,
    target: Target | None = None,
    precision: Precision | None = None,
    bundle: Path | None = None,
    ratio: float | None = None,
    source_layers: tuple[int, int] | None = None,
    focus_layers: tuple[int, int] | None = None,
    images: Path | None = None,
    max_tiles: int | None = None,
    max_batch: int | None = None,
    verify: bool = True,
) -> Exported:
    """Everything that can be refused is refused before any weights are fetched."""
    check_replaceable(out)
    lowering = choose_lowering(target, precision)
    given = read_bundle(bundle) if bundle else None
    samples = [
        built_in_sample(),
        *read_samples(images_in(images) if images else [], every_tile=False),
    ]
    checkpoint = Checkpoint(get_family(family), model or DEFAULT_MODELS[family])
    vision = checkpoint.config.vision_config
    recipe = choose_recipe(
        family,
        vision.num_hidden_layers,
        checkpoint.family.live_depth(checkpoint.config),
        base=given.require_recipe() if given else None,
        source_layers=source_layers,
        focus_layers=focus_layers,
        ratio=ratio,
    )
    processor = checkpoint.image_processor(max_tiles)
    preprocessing = _preprocessing(checkpoint, processor)
    max_batch = max_batch or max(preprocessing.most_tiles(vision.image_size), DEFAULT_BATCH)
    job = _Job(
        checkpoint, processor, preprocessing, recipe, lowering.target, max_batch, samples, given
    )

    def write(precision: Precision, folder: Path) -> Callable[[], Report]:
        expectations = _write_folder(job, precision, folder)
        return lambda: compare(load(folder, lowering.backend), expectations)

    return publish(out, lowering, write, verify=verify)


def _preprocessing(checkpoint: Checkpoint, processor: Any) -> Preprocessing:
    side = checkpoint.config.vision_config.image_size
    refusal = FocusError(
        f"The image processor of {checkpoint.model} does not give whole-number sizes that make the "
        f"{side} px tiles of its encoder. Check its preprocessor_config.json."
    )
    try:
        given = Preprocessing(checkpoint.family.steps(processor), int(processor.resample))
        preprocessing = msgspec.convert(msgspec.to_builtins(given), Preprocessing)  # validates
    except (msgspec.ValidationError, TypeError) as error:
        raise refusal from error
    tile = preprocessing.steps[-1].apply(Image.new("RGB", (1, 1)), 0)
    if not processor.do_resize or tile.size != (side, side):
        raise refusal
    return preprocessing


def _bundle_in_use(job: _Job, source: Source) -> Bundle:
    if job.bundle and job.bundle.recipe == job.recipe:
        return job.bundle
    family = job.checkpoint.family.name
    origin = "built in" if job.recipe == RECIPES[family].recipe else "given at export"
    return Bundle(family=family, source=source, data={"recipe": origin}, recipe=job.recipe)


def _write_folder(job: _Job, precision: Precision, folder: Path) -> Expectations:
    family, vision = job.checkpoint.family, job.checkpoint.config.vision_config
    log.info("Loading the vision encoder of %s", job.checkpoint.model)
    model, source = job.checkpoint.load_encoder()
    if job.bundle:
        job.bundle.check_source(source)
    write_bundle(folder / BUNDLE, _bundle_in_use(job, source))
    expectations = Expectations(family, model, job.processor, job.recipe, job.samples)
    probe = next(iter(expectations))
    shapes = Shapes(
        tile_size=vision.image_size,
        patch_size=vision.patch_size,
        has_cls=family.has_cls,
        width=vision.hidden_size,
        output_tokens=probe.stock.shape[1],
        output_width=probe.stock.shape[2],
        max_batch=job.max_batch,
    )
    count = kept_count(job.recipe.ratio, shapes.tokens)
    slots = probe.slots(count, shapes.has_cls)
    write_probe(
        folder,
        pixels=probe.levels[-1:],
        count=count,
        slots=slots[-1:],
        embeddings=probe.masked[-1:],
    )

    log.info("Tracing, and applying the passes for target %s", job.target)
    try:
        traced = trace(family, model, job.processor)
        stages = make_stages(
            traced, job.recipe, has_cls=shapes.has_cls, for_gpu=job.target != "cpu"
        )
    except PassError as error:
        raise FocusError(f"This encoder is not built as a {family.name}'s is. {error}") from error
    if half := HALF_TYPES.get(graph_precision(job.target, precision)):
        overflows: list[set[str]] = [set(), set()]  # bf16 has the range of fp32
        if precision == "fp16":
            log.info("Measuring activations, to keep in fp32 what would overflow")
            tiles = [extreme_tiles(shapes.tile_size), *(e.levels[e.chosen] for e in expectations)]
            overflows = find_overflows(stages, np.concatenate(tiles), folder)
        for stage, overflowing in zip(stages, overflows, strict=True):
            set_precision(stage, half, overflowing)
    for stage, name in zip(stages, STAGES, strict=True):
        save_graph(stage, folder / name)
    ir.save(dpp_graph(has_cls=shapes.has_cls), folder / SELECTION)

    manifest = EncoderManifest(
        family=family.name,
        source=source,
        target=job.target,
        precision=precision,
        recipe=job.recipe,
        preprocessing=job.preprocessing,
        shapes=shapes,
        files=records(folder),
    )
    write_manifest(folder, manifest)
    return expectations
