"""LLaDA: the decoder alone. The families that add an image tokenizer build on it."""

from abc import ABC, abstractmethod
from typing import Any

from focus_export.decoders.image_tokenizer import ImageTokenizerModule
from focus_export.repository import Repository
from focus_export.templates import STAND_IN, chat_parts, text_parts
from focus_runtime.decoding.prompt import Layout
from focus_runtime.preprocessing import Preprocessing

END_OF_TURN = "<|eot_id|>"


class Llada:
    name = "llada"
    model_types: tuple[str, ...] = ("llada", "mmada")

    def layout(self, tokenizer: Any) -> Layout:
        if tokenizer.chat_template:
            return Layout(chat_parts(tokenizer))
        return Layout(text_parts(tokenizer, STAND_IN, wrap=True))

    def end_ids(self, tokenizer: Any) -> list[int]:
        """The tokens that end an answer, besides end of text."""
        added = tokenizer.get_added_vocab()
        return [added[END_OF_TURN]] if END_OF_TURN in added else []


class WithImages(Llada, ABC):
    max_pixels: int  # the published size

    @abstractmethod
    def check(self, decoder: Repository) -> None:
        """Refuse the other family's checkpoint, whose tensors would fit."""

    @abstractmethod
    def image_tokenizer(
        self, decoder: Repository, model: str | None, revision: str | None = None
    ) -> ImageTokenizerModule:
        """From `model`, or from the family's usual place."""

    @abstractmethod
    def preprocessing(self, max_pixels: int, stride: int) -> Preprocessing: ...


FAMILY = Llada()
