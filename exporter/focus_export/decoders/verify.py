"""Compare a decoder with its source model."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from focus_export.decoders.image_tokenizer import ImageTokenizerModule
from focus_export.decoders.reference import expected_step
from focus_export.decoders.source import DecoderSource
from focus_export.families import get_decoder_family
from focus_export.families.llada import WithImages
from focus_export.reports import Verdict
from focus_export.repository import located
from focus_export.samples import scene
from focus_runtime import FocusError, load
from focus_runtime.backends.decoder import DecoderBackend
from focus_runtime.comparison import distance
from focus_runtime.decoding.decoder import open_prompter
from focus_runtime.decoding.probe import Case, Findings, examine
from focus_runtime.decoding.prompt import Prompter
from focus_runtime.folder import open_folder
from focus_runtime.images import read_image
from focus_runtime.manifest import DecoderManifest

log = logging.getLogger(__name__)

QUESTION = "Describe this image."
MASKS = 4
SMALL_GRID = (8, 6)  # codes: a whole image would cost every first load a long step
RANDOM_PROMPT = 28


@dataclass(frozen=True)
class Report(Verdict):
    backend: str
    prompts: int
    findings: Findings  # of the worst one

    def rows(self) -> dict[str, object]:
        return {"checked": f"{self.prompts} prompt(s) on {self.backend}", **self.findings.rows()}


def make_case(
    source: DecoderSource,
    prompter: Prompter | None,
    image_tokenizer: ImageTokenizerModule | None,
    bits: int | None,
    pixels: np.ndarray | None = None,
) -> Case:
    """A question about `pixels`, or about a small drawn image. Random ids if there is no text."""
    case = {}
    if image_tokenizer:
        if pixels is None:
            width, height = (image_tokenizer.stride * codes for codes in SMALL_GRID)
            pixels = np.asarray(scene().resize((width, height), Image.Resampling.BICUBIC))
        case = image_tokenizer.expected(pixels)
    if prompter:
        ids = prompter.sequence(case.get("codes"), QUESTION, MASKS)
    else:
        prompt = np.random.default_rng(0).integers(source.config.vocab_size, size=RANDOM_PROMPT)
        ids = np.append(prompt[prompt != source.mask_id], [source.mask_id] * MASKS).astype(np.int32)
    return case | expected_step(source, ids, bits)


def logit_error(source: DecoderSource, case: Case) -> float:
    """What rounding the weights did to a case."""
    exact = expected_step(source, case["ids"], None, case["shift"])["logits"]
    return distance(case["logits"][None], exact[None]).relative_error


def compare(backend: DecoderBackend, cases: Sequence[Case]) -> Report:
    found = [examine(backend, case) for case in cases]
    worst = max(found, key=lambda f: (len(f.failures()), f.distances["logits"].relative_error))
    failures = worst.failures()
    return Report(backend.description, len(cases), worst, failures=failures, passed=not failures)


def verify(
    folder: Path,
    images: Sequence[Path] = (),
    *,
    model: str | None = None,
    image_tokenizer: str | None = None,
    backend: str = "auto",
) -> Report:
    """One step for each of `images` at full size, or for a small drawn one if there are none."""
    opened = open_folder(folder, DecoderManifest)
    manifest: DecoderManifest = opened.manifest
    image, family = manifest.image_tokenizer, get_decoder_family(manifest.family)
    if images and not image:
        raise FocusError(f"{folder} has no image tokenizer. Verify it without images.")
    pixels = [np.asarray(image.preprocessing.apply(read_image(p))) for p in images] if image else []
    source = DecoderSource(manifest.family, *located(manifest.source, model))
    source.check_is(manifest.source, source.source.fingerprint)
    module = None
    if image and isinstance(family, WithImages):
        if image.source.model == manifest.source.model:  # it has moved with the decoder
            image_tokenizer = image_tokenizer or model
        module = family.image_tokenizer(source, *located(image.source, image_tokenizer))
    prompter = open_prompter(opened)
    log.info("Running the source model, a layer at a time")
    bits = manifest.integer_bits
    cases = [make_case(source, prompter, module, bits, each) for each in pixels]
    cases = cases or [make_case(source, prompter, module, bits)]
    del module
    gc.collect()
    return compare(load(opened, backend).backend, cases)
