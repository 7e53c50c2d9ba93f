"""From a decoder's checkpoint to a verified engine folder."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx_ir as ir
from msgspec.structs import replace
from transformers import PreTrainedTokenizerFast

import focus_passes as passes
from focus_export.decoders.image_tokenizer import ImageTokenizerModule
from focus_export.decoders.pieces import piecewise_backend, run_in_pieces
from focus_export.decoders.source import DecoderSource
from focus_export.decoders.tracing import make_step, trace
from focus_export.decoders.verify import Report, compare, logit_error, make_case
from focus_export.families import DECODERS, get_decoder_family
from focus_export.families.llada import Llada, WithImages
from focus_export.measuring import past_limit
from focus_export.output_folder import check_replaceable
from focus_export.publishing import Exported, publish
from focus_export.staging import HALF_TYPES, save_graph
from focus_export.targets import choose_lowering
from focus_passes.editing import finish
from focus_runtime import FocusError
from focus_runtime.backends.decoder import decoder_inputs
from focus_runtime.bundle import read_bundle, write_bundle
from focus_runtime.decoding.decoder import open_prompter
from focus_runtime.decoding.probe import Case
from focus_runtime.decoding.prompt import Codes, Layout, Tokens
from focus_runtime.folder import Folder, records, write_manifest
from focus_runtime.manifest import (
    BUNDLE,
    DECODER,
    IMAGE_TOKENIZER,
    SAMPLER,
    TEXT_TOKENIZER,
    DecoderManifest,
    DecoderShapes,
    ImageTokenizer,
    Integers,
    Precision,
    Quantization,
    Target,
    graph_precision,
)
from focus_runtime.probe import write_probe

log = logging.getLogger(__name__)

DEFAULT_BATCH = 2
GROUP_SIZE = 256
MAX_BLOCK = 1024
ROOM_FOR_TEXT = 2048
LENGTHS = range(512, 65536 + 1)
LEAST_PIXELS = 128 * 128


def export(
    family: str,
    out: Path,
    *,
    model: str | None = None,
    image_tokenizer: str | None = None,
    target: Target | None = None,
    precision: Precision | Integers | None = None,
    bundle: Path | None = None,
    max_pixels: int | None = None,
    max_length: int | None = None,
    max_batch: int | None = None,
    verify: bool = True,
) -> Exported:
    """Everything that can be refused is refused before the decoder's weights are fetched."""
    check_replaceable(out)
    lowering = choose_lowering(target, precision, decoder=True)
    given = read_bundle(bundle) if bundle else None
    kind = get_decoder_family(family)
    source = DecoderSource(family, model or DECODERS[family])
    if isinstance(kind, WithImages):
        kind.check(source)
    tokenizer, layout = _text(kind, source)
    module = image = None
    if isinstance(kind, WithImages):
        module, image = _images(kind, source, image_tokenizer, max_pixels or kind.max_pixels)
    end_ids = list(dict.fromkeys([source.end_id, *(kind.end_ids(tokenizer) if layout else [])]))
    if layout:
        needed = [*end_ids, len(tokenizer) - 1, *_ids_of(layout, module)]
        source.check_ids(needed, f"Its tokenizers and its decoder are not one {family} model.")
    shapes = _shapes(source, image, max_length, max_batch)

    log.info("Reading the weights of %s", source.model)
    manifest = DecoderManifest(
        family=family,
        source=source.source,
        target=lowering.target,
        precision=lowering.precisions[0],
        quantization=Quantization(lowering.integers, 0) if lowering.integers else None,
        files={},
        shapes=shapes,
        mask_id=source.mask_id,
        end_ids=tuple(end_ids),
        layout=layout,
        image_tokenizer=image,
    )
    if given:
        given.check_fits(manifest)

    def write(precision: Precision, folder: Path) -> Callable[[], Report]:
        attempt = replace(manifest, precision=precision)
        case = _write_inputs(attempt, source, tokenizer, module, folder)
        products = _write_graphs(attempt, source, case, folder)
        if attempt.quantization:
            log.info("Running the source model again, to measure what rounding costs")
            measured = Quantization(
                attempt.quantization.type, products, 0, logit_error(source, case)
            )
            attempt = replace(attempt, quantization=measured)
        if given:
            write_bundle(folder / BUNDLE, given)
        write_manifest(folder, attempt := replace(attempt, files=records(folder)))

        def check() -> Report:
            log.info("Running the exported graphs, a layer at a time")
            return compare(piecewise_backend(Folder(folder, attempt)), [case])

        return check

    return publish(out, lowering, write, verify=verify)


def _text(family: Llada, source: DecoderSource) -> tuple[Any, Layout | None]:
    if source.file(TEXT_TOKENIZER):
        tokenizer = source.pretrained(PreTrainedTokenizerFast)
        return tokenizer, family.layout(tokenizer)
    if isinstance(family, WithImages):
        raise FocusError(
            f"{source.model} has no {TEXT_TOKENIZER}. Give --model the whole checkpoint, or run "
            "`focus-export llada` for the decoder alone."
        )
    log.warning(
        "%s has no %s, so the engine will serve only `unmask`.", source.model, TEXT_TOKENIZER
    )
    return None, None


def _images(
    family: WithImages, source: DecoderSource, model: str | None, max_pixels: int
) -> tuple[ImageTokenizerModule, ImageTokenizer]:
    if not LEAST_PIXELS <= max_pixels <= family.max_pixels:
        raise FocusError(
            f"--max-pixels for {family.name} is {LEAST_PIXELS} to {family.max_pixels}."
        )
    module = family.image_tokenizer(source, model)
    preprocessing = family.preprocessing(max_pixels, module.stride)
    return module, ImageTokenizer(module.source, preprocessing, module.stride, module.channels)


def _ids_of(layout: Layout, module: ImageTokenizerModule | None) -> list[int]:
    ids = list(layout.closing)
    for part in layout.prompt:
        if isinstance(part, Tokens):
            ids += part.ids
        elif isinstance(part, Codes) and module:
            ids += [*part.row_end, part.offset + module.code_count - 1]
    return ids


def _shapes(
    source: DecoderSource, image: ImageTokenizer | None, max_length: int | None, batch: int | None
) -> DecoderShapes:
    config, codes = source.config, image.most_codes if image else 0
    max_length = max_length or min(max(source.context, codes + ROOM_FOR_TEXT), LENGTHS[-1])
    if max_length - codes not in LENGTHS or max_length not in LENGTHS:
        raise FocusError(f"--max-length for this model is {codes + LENGTHS[0]} to {LENGTHS[-1]}.")
    return DecoderShapes(
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        head_size=config.head_dim,
        vocabulary=config.vocab_size,
        group_size=GROUP_SIZE,
        max_length=max_length,
        max_block=min(MAX_BLOCK, max_length),
        max_batch=batch or DEFAULT_BATCH,
    )


def _write_inputs(
    manifest: DecoderManifest,
    source: DecoderSource,
    tokenizer: Any,
    module: ImageTokenizerModule | None,
    folder: Path,
) -> Case:
    """Both tokenizers, and the probe."""
    if manifest.layout:
        tokenizer.backend_tokenizer.save(str(folder / TEXT_TOKENIZER), pretty=False)
    if module:
        log.info("Tracing the image tokenizer")
        save_graph(module.trace(), folder / IMAGE_TOKENIZER)
    log.info("Running the source model, a layer at a time")
    bits = manifest.integer_bits
    case = make_case(source, open_prompter(Folder(folder, manifest)), module, bits)
    write_probe(folder, **case)
    return case


def _write_graphs(
    manifest: DecoderManifest, source: DecoderSource, case: Case, folder: Path
) -> int:
    """Returns the number of matrices that are stored as integers."""
    log.info("Tracing the decoder, and applying the passes for target %s", manifest.target)
    shapes = manifest.shapes
    graph = trace(source, shapes.max_length)
    make_step(graph, manifest.mask_id)
    if half := HALF_TYPES.get(graph_precision(manifest.target, manifest.precision)):
        measured = manifest.precision == "fp16"  # bf16 has the range of fp32
        passes.set_precision(
            graph, half, _overflows(graph, manifest, case, folder) if measured else ()
        )
    bits = manifest.integer_bits
    products = passes.integer_weights(graph, bits) if bits else 0
    if not half and manifest.target == "cpu":
        passes.narrow_weights(graph)
    log.info("Writing the weights")
    save_graph(graph, folder / DECODER)
    sampler = passes.sampler_graph(shapes.vocabulary, manifest.mask_id, shapes.group_size)
    ir.save(sampler, folder / SAMPLER)
    return products


def _overflows(graph: ir.Model, manifest: DecoderManifest, case: Case, scratch: Path) -> set[str]:
    log.info("Measuring activations, to keep in fp32 what would overflow")
    tapped = graph.clone()
    passes.narrow_weights(tapped)
    names = passes.tap_ranges(tapped)
    finish(tapped)
    answer = case["ids"] == manifest.mask_id
    rows = answer.nonzero()[0]
    feeds = decoder_inputs(manifest.shapes, [case["ids"]], [answer], [rows], case["shift"])
    return past_limit(names, run_in_pieces(tapped, feeds, scratch)["ranges"])
