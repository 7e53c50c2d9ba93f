"""Answers from an encoder and a vLLM server, with no torch and no checkpoint."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from focus_calibration.evaluation.answerer import Prompt
from focus_calibration.evaluation.encoder_answerer import MaskingAnswerer
from focus_runtime import Encoder, ImageError
from focus_runtime.pieces import EncoderLayout
from focus_runtime.serving.endpoint import Endpoint, Request
from focus_runtime.serving.inputs import asking, image_part, servable_layout


class _ServedLanguage:
    def __init__(self, layout: EncoderLayout, endpoint: Endpoint) -> None:
        self._layout, self._endpoint = layout, endpoint
        self.identity = endpoint.url, endpoint.model, endpoint.checkpoint

    def row(self, image: Image.Image, grid: tuple[int, int], prompt: Prompt) -> Prompt:
        return prompt

    def group(
        self, embeddings: np.ndarray, grid: tuple[int, int], rows: Sequence[Prompt]
    ) -> list[Request]:
        image = image_part(self._layout, embeddings, grid)
        return [
            Request(
                asking(self._layout, image, x.text), len(embeddings), x.max_tokens, x.one_sentence
            )
            for x in rows
        ]

    def answer(self, groups: Sequence[list[Request]], most_rows: int) -> list[str | ImageError]:
        answers = self._endpoint.ask([request for group in groups for request in group], most_rows)
        return [x if isinstance(x, ImageError) else x.text for x in answers]


class ServedAnswerer(MaskingAnswerer):
    def __init__(self, engine: Encoder, endpoint: Endpoint, batch: int | None = None) -> None:
        language = _ServedLanguage(servable_layout(engine), endpoint)
        super().__init__(engine, language, str(endpoint), batch)
