"""Answers from an encoder and its checkpoint's language model."""

from collections.abc import Sequence

import torch
from PIL import Image

from focus_calibration.evaluation.encoder_answerer import (
    EncoderAnswerer,
    MaskingAnswerer,
    Seen,
    selection_name,
)
from focus_export.language_model import LanguageModel
from focus_export.variants import Variants
from focus_runtime import Encoder
from focus_runtime.manifest import EncoderManifest, Recipe
from focus_runtime.masking import Masking
from focus_runtime.preprocessing import Tiles


class EngineAnswerer(MaskingAnswerer):
    def __init__(self, engine: Encoder, language: LanguageModel, batch: int | None = None) -> None:
        super().__init__(engine, language, language.checkpoint.model, batch)

    def _see(
        self, image: Image.Image, tiles: Tiles, methods: Sequence[Masking | None]
    ) -> list[Seen]:
        seen = super()._see(image, tiles, methods)
        return [Seen(torch.from_numpy(x.embeddings), x.mask) for x in seen]


class VariantAnswerer(EncoderAnswerer[Recipe]):
    """For any layers, which an engine fixes at export."""

    _language: LanguageModel

    def __init__(
        self, manifest: EncoderManifest, language: LanguageModel, batch: int | None = None
    ) -> None:
        super().__init__(manifest, language, batch)
        self._variants = Variants(language.checkpoint.family, language.model.base_model)
        self.identity = manifest.preprocessing, language.identity
        self.description = language.checkpoint.model

    def name(self, method: Recipe) -> str:
        return selection_name(method, method)

    def _see(
        self, image: Image.Image, tiles: Tiles, methods: Sequence[Recipe | None]
    ) -> list[Seen]:
        processed = self._language.prompts.processor.image_processor(
            images=[image], return_tensors="pt"
        )
        by_tile = [
            self._variants.encode(x, methods)
            for x in self._language.checkpoint.family.inputs(processed)
        ]
        return [Seen(torch.cat(parts)) for parts in zip(*by_tile, strict=True)]
