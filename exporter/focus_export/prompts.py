"""A question about an image as the token ids of a checkpoint's own chat template."""

import inspect
from functools import cache
from typing import Any

from PIL import Image
from transformers import PROCESSOR_MAPPING, ProcessorMixin

from focus_export.checkpoint import Checkpoint
from focus_export.templates import STAND_IN
from focus_runtime import FocusError, ImageError
from focus_runtime.manifest import EncoderManifest

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Prompts:
    def __init__(self, processor: Any) -> None:
        self.processor = processor
        content = [{"type": "image"}, {"type": "text", "text": STAND_IN}]
        template = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )
        self._before, self._after = template.split(STAND_IN)
        self._image_id = processor.tokenizer.convert_tokens_to_ids(processor.image_token)
        self._special = {
            n: x.content for n, x in processor.tokenizer.added_tokens_decoder.items() if x.special
        }
        self._places: dict[tuple[int, int], list[int]] = {}
        self._around = cache(self._tokenize)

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
        before, after = self._around(question)
        return [*before, *self._places[grid], *after]

    def _tokenize(self, question: str) -> tuple[list[int], list[int]]:
        """What comes before the image and after it. A special token in `question` stays text."""
        tokenizer, first = self.processor.tokenizer, len(self._before)
        has_bos = bool(tokenizer.bos_token) and self._before.startswith(tokenizer.bos_token)
        encoded = tokenizer(
            self._before + question + self._after,
            add_special_tokens=not has_bos,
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
        place = ids.index(self._image_id)
        return ids[:place], ids[place + 1 :]


def load_processor(checkpoint: Checkpoint, manifest: EncoderManifest) -> Any:
    """With the folder's limits on tiles and pixels."""
    if not any(map(checkpoint.file, TOKENIZER_FILES)):
        raise FocusError(f"{checkpoint.model} has no tokenizer. Give --model the whole checkpoint.")
    processor = checkpoint.pretrained(_without_video(PROCESSOR_MAPPING[type(checkpoint.config)]))
    if not getattr(processor, "chat_template", None):
        raise FocusError(f"{checkpoint.model} has no chat template. Add its chat_template.json.")
    processor.image_processor = checkpoint.image_processor(manifest.most_tiles, manifest.max_pixels)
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
