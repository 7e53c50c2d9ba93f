"""Where a checkpoint keeps its config, tensors and image processor."""

import logging
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, AutoImageProcessor

from focus_export.repository import Repository, loading

if TYPE_CHECKING:
    from focus_export.families.base import Family

log = logging.getLogger(__name__)

T = TypeVar("T")


class Layout:
    """transformers' own. A subclass presents another layout as if it were that."""

    has_language_model = True  # one that transformers can load
    tower: Repository | None = None  # if the vision tower is a checkpoint of its own

    def __init__(self, family: "Family", repository: Repository) -> None:
        self.family, self.repository = family, repository
        self.config = self.read_config()

    @property
    def has_usual_conversation(self) -> bool:
        """Whether the family's published one suits this checkpoint, should it have no template."""
        return True

    def read_config(self) -> Any:
        return self.repository.pretrained(AutoConfig)

    def model_class(self) -> Any:
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(self.config)]

    def tensors(self) -> dict[str, torch.Tensor]:
        """Those of the family's parts, under names that `model_class` loads."""
        return self.repository.tensors(self.family.exports)

    def image_processor(self) -> Any:
        """transformers' Pillow processor."""
        if self.repository.has_image_processor():
            return self.repository.pretrained(AutoImageProcessor, backend="pil")
        return self.usual_processor(self.repository)

    def usual_processor(self, lacking: Repository) -> Any:
        processor = self.family.default_processor(self.config)
        log.warning("%s has no image processor, so the family's usual one is used.", lacking.model)
        return processor

    def settings(self, schema: type[T]) -> T:
        """A config.json that transformers does not know."""
        with loading(f"the config.json of {self.repository.model}"):
            return msgspec.convert(self.repository.settings, schema)


def renamed(name: str, rules: Sequence[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def bare_language_model(width: int) -> dict[str, Any]:
    """A text config of which only the width is used."""
    return {"model_type": "llama", "hidden_size": width, "num_attention_heads": 1}
