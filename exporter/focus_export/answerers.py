"""Answers from an encoder and its checkpoint's language model."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image

from focus_calibration.evaluation.answerer import Answerer, Job, Method, Reply
from focus_export.language_model import LanguageModel
from focus_export.variants import Variants
from focus_runtime import Encoder, ImageError
from focus_runtime.manifest import EncoderManifest, Recipe
from focus_runtime.masking import UNMASKED, Masking
from focus_runtime.picture import mask_picture
from focus_runtime.preprocessing import Tiles, prepare

BATCH = 32


@dataclass(frozen=True)
class _Seen:
    embeddings: torch.Tensor
    mask: Image.Image | None = None


class _EncoderAnswerer(Answerer[Method]):
    description_tokens = 512

    def __init__(
        self, manifest: EncoderManifest, language: LanguageModel, batch: int | None
    ) -> None:
        self._manifest, self._language, self.batch = manifest, language, batch or BATCH

    @abstractmethod
    def _see(
        self, image: Image.Image, tiles: Tiles, methods: Sequence[Method | None]
    ) -> list[_Seen]: ...

    def answer(self, jobs: Sequence[Job[Method]]) -> list[Reply[Method] | ImageError]:
        manifest, language, groups = self._manifest, self._language, []
        outcomes: list[dict[Method | None, Image.Image] | ImageError] = []
        for job in jobs:
            try:
                tiles = prepare(job.image, manifest.preprocessing, manifest.shapes.square_size)
                rows = [
                    [language.row(job.image, tiles.grid, x) for x in prompts]
                    for prompts in job.prompts.values()
                ]
            except ImageError as error:
                outcomes.append(error)
                continue
            seen = self._see(job.image, tiles, list(job.prompts))
            groups += [
                language.group(x.embeddings, tiles.grid, some)
                for x, some in zip(seen, rows, strict=True)
            ]
            outcomes.append({m: x.mask for m, x in zip(job.prompts, seen, strict=True) if x.mask})
        # Whole images come, so a batch is a little over its size, and is not worth splitting.
        texts = iter(language.answer(groups, 2 * self.batch))
        return [
            masks
            if isinstance(masks, ImageError)
            else Reply(
                {m: [next(texts) for _ in prompts] for m, prompts in job.prompts.items()}, masks
            )
            for job, masks in zip(jobs, outcomes, strict=True)
        ]


class EngineAnswerer(_EncoderAnswerer[Masking]):
    def __init__(self, engine: Encoder, language: LanguageModel, batch: int | None = None) -> None:
        super().__init__(engine.manifest, language, batch)
        self._engine = engine
        self.identity = engine.manifest.to_json(), engine.backend.description, language.identity
        self.description = (
            f"{language.checkpoint.model}, its encoder on {engine.backend.description}"
        )

    def name(self, method: Masking) -> str:
        shift = [] if method.logit_shift is None else [f"logit shift {method.logit_shift:g}"]
        name = _name(method, self._manifest.recipe)
        return ", ".join([name, *["inverted"] * method.invert, *shift])

    def _see(
        self, image: Image.Image, tiles: Tiles, methods: Sequence[Masking | None]
    ) -> list[_Seen]:
        runs = self._engine.backend.run_each(tiles, [method or UNMASKED for method in methods])
        return [
            _Seen(
                torch.from_numpy(outputs.embeddings).flatten(0, 1),
                mask_picture(tiles, outputs.keep, self._manifest.shapes) if method else None,
            )
            for method, outputs in zip(methods, runs, strict=True)
        ]


class VariantAnswerer(_EncoderAnswerer[Recipe]):
    """For any layers, which an engine fixes at export."""

    def __init__(
        self, manifest: EncoderManifest, language: LanguageModel, batch: int | None = None
    ) -> None:
        super().__init__(manifest, language, batch)
        self._variants = Variants(language.checkpoint.family, language.model.base_model)
        self.identity = manifest.preprocessing, language.identity
        self.description = language.checkpoint.model

    def name(self, method: Recipe) -> str:
        return _name(method, method)

    def _see(
        self, image: Image.Image, tiles: Tiles, methods: Sequence[Recipe | None]
    ) -> list[_Seen]:
        processed = self._language.prompts.processor.image_processor(
            images=[image], return_tensors="pt"
        )
        by_tile = [
            self._variants.encode(x, methods)
            for x in self._language.checkpoint.family.inputs(processed)
        ]
        return [_Seen(torch.cat(parts)) for parts in zip(*by_tile, strict=True)]


def _name(selection: Masking | Recipe, layers: Recipe) -> str:
    return "{} {:g}, source {}-{}, focus {}-{}".format(
        selection.strategy, selection.ratio, *layers.source_layers, *layers.focus_layers
    )
