"""Shikra: LLaVA's original layout with a linear projector, on images that are padded with white.

The published checkpoint is a delta on LLaMA, but its projector is absolute.
"""

from typing import Any

import numpy as np
from transformers import LlavaImageProcessorPil

from focus_export.families.conversation import VICUNA, Conversation
from focus_export.families.layout import Layout
from focus_export.families.llava import Llava
from focus_export.families.original_llava import OriginalLlava
from focus_export.repository import Repository

WHITE = (255, 255, 255)


class WhitePadding(LlavaImageProcessorPil):
    def pad_to_square(self, image: np.ndarray, background_color: Any = None) -> np.ndarray:
        return super().pad_to_square(image, WHITE)


class ShikraLayout(OriginalLlava):
    def padded(self, settings: dict[str, Any]) -> Any:
        return WhitePadding.from_dict(settings | {"do_pad": True})


class Shikra(Llava):
    name = "shikra"
    model_types = ("shikra",)
    conversation = Conversation(VICUNA.format("<im_start>{image}<im_end> {question}"), "<im_patch>")

    def layout(self, repository: Repository, tower: str | None) -> Layout:
        return ShikraLayout(self, repository, tower)

    def padding(self, processor: Any) -> tuple[int, int, int]:
        return WHITE


FAMILY = Shikra()
