"""A question about an image as the token ids of a checkpoint's own chat template."""

import inspect
from functools import cache
from typing import Any

from PIL import Image
from transformers import PROCESSOR_MAPPING, ProcessorMixin

from focus_export.checkpoint import Checkpoint
from focus_export.repository import loading
from focus_export.templates import STAND_IN
from focus_runtime import FocusError, ImageError
from focus_runtime.decoding.prompt import check_prompt

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class NoTemplateError(FocusError):
    """The checkpoint does not say how its prompts are made."""


class Prompts:
    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.template = _render(processor, STAND_IN)
        if self.template.count(STAND_IN) != 1:
            raise FocusError("The chat template does not show a user's message exactly once.")
        self._before, self._after = self.template.split(STAND_IN)
        self.trims = _render(processor, f" {STAND_IN}\n") == self.template
        start = processor.tokenizer.bos_token
        self.adds_start = not (start and self.template.startswith(start))
        self._image_id = processor.tokenizer.convert_tokens_to_ids(processor.image_token)
        self._special = {
            n: x.content for n, x in processor.tokenizer.added_tokens_decoder.items() if x.special
        }
        self._places: dict[tuple[int, int], list[int]] = {}
        self.around = cache(self._tokenize)

    def ids(self, image: Image.Image, grid: tuple[int, int], question: str) -> list[int]:
        """The processor runs once for each grid, which is all that the image's tokens depend on."""
        if grid not in self._places:
            try:
                made = self.processor(
                    text=self.processor.image_token, images=[image], add_special_tokens=False
                )
            except ValueError as error:
                raise ImageError(f"the checkpoint's own processor refuses it: {error}.") from error
            self._places[grid] = [*map(int, made["input_ids"][0])]
        before, after = self.around(question)
        return [*before, *self._places[grid], *after]

    def _tokenize(self, question: str) -> tuple[list[int], list[int]]:
        """What comes before the image and after it. A special token in `question` stays text."""
        check_prompt(question)
        tokenizer, first = self.processor.tokenizer, len(self._before)
        question = question.strip() if self.trims else question
        encoded = tokenizer(
            self._before + question + self._after,
            add_special_tokens=self.adds_start,
            return_offsets_mapping=True,
        )
        ids: list[int] = []
        for token, (start, end) in zip(
            encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            if first < end and start < first + len(question) and token in self._special:
                ids += tokenizer.encode(
                    self._special[token], add_special_tokens=False, split_special_tokens=True
                )
            else:
                ids.append(token)
        if self._image_id not in ids:
            raise FocusError("The chat template has no place for an image.")
        place = ids.index(self._image_id)
        return ids[:place], ids[place + 1 :]


def _render(processor: Any, question: str) -> str:
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    with loading("the chat template"):
        return str(
            processor.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
        )


def load_processor(checkpoint: Checkpoint, image_processor: Any) -> Any:
    if not checkpoint.layout.has_language_model:
        raise NoTemplateError(
            f"transformers cannot load a language model from {checkpoint.model}. Export from a "
            "checkpoint in transformers' own layout, such as a -hf one."
        )
    if not any(map(checkpoint.file, TOKENIZER_FILES)):
        raise NoTemplateError(
            f"{checkpoint.model} has no tokenizer. Give --model the whole checkpoint."
        )
    processor = checkpoint.pretrained(_without_video(PROCESSOR_MAPPING[type(checkpoint.config)]))
    if not getattr(processor, "chat_template", None):
        raise NoTemplateError(
            f"{checkpoint.model} has no chat template. Add its chat_template.json."
        )
    processor.image_processor = image_processor
    return processor


def _without_video(kind: Any) -> Any:
    """Leaves out an optional video processor: it needs torchvision, and nothing else here does."""
    video = inspect.signature(kind.__init__).parameters.get("video_processor")
    if video is None or video.default is not None:
        return kind
    parts = [part for part in kind.get_attributes() if part != "video_processor"]

    def initialise(self: Any, *given: Any, **options: Any) -> None:
        ProcessorMixin.__init__(self, *given[: len(parts)], **options)

    members = {"get_attributes": classmethod(lambda _: parts)}
    stills = type("Stills", (ProcessorMixin,), {"__init__": initialise})
    return type(kind.__name__, (kind, stills), members)
