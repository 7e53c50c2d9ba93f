"""InternVL2.5: InternViT on a grid of tiles and a thumbnail, a pixel shuffle and a projector."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import GotOcr2ImageProcessorPil
from transformers.utils.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from focus_export.families.base import Family
from focus_export.families.conversation import CHAT_ML, Conversation
from focus_export.families.layout import Layout
from focus_export.families.original_internvl import OriginalInternVl
from focus_export.repository import Repository
from focus_runtime.preprocessing import Grid, Step

SYSTEM = (  # which the 2.5 models were trained with
    "你是书生·万象，英文名是InternVL，"  # noqa: RUF001
    "是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)


class Converted(Layout):
    def image_processor(self) -> Any:
        processor = super().image_processor()
        processor.crop_to_patches = True  # InternVLProcessor asks for it, whatever the file says
        return processor


class InternVl(Family):
    name = "internvl"
    model_types = ("internvl", "internvl_chat")
    parts = ("vision_tower", "multi_modal_projector")
    has_cls = True
    conversation = Conversation(
        CHAT_ML.format(SYSTEM, "{image}\n{question}"), "<IMG_CONTEXT>", "<img>", end="</img>"
    )

    def layout(self, repository: Repository, tower: str | None) -> Layout:
        is_original = repository.settings["model_type"] == "internvl_chat"
        return (OriginalInternVl if is_original else Converted)(self, repository)

    def layers(self, model: Any) -> Sequence[Any]:
        return list(model.vision_tower.encoder.layer)

    def pooled(self, entries: list[torch.Tensor]) -> Any:
        return torch.stack(entries)

    def default_processor(self, config: Any) -> Any:
        height, width = config.vision_config.image_size
        return GotOcr2ImageProcessorPil(
            size={"height": height, "width": width},
            crop_to_patches=True,
            image_mean=IMAGENET_DEFAULT_MEAN,
            image_std=IMAGENET_DEFAULT_STD,
        )

    def limit_tiles(self, processor: Any, max_tiles: int) -> None:
        processor.max_patches = min(processor.max_patches, max(max_tiles - 1, 1))
        processor.min_patches = min(processor.min_patches, processor.max_patches)

    def steps(self, processor: Any) -> tuple[Step, ...]:
        return (Grid(processor.size.height, processor.min_patches, processor.max_patches),)


FAMILY = InternVl()
