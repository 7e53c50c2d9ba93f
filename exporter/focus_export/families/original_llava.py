"""LLaVA's original layout: the projector is in the checkpoint, and CLIP is a checkpoint apart."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from msgspec import Struct
from transformers import (
    AutoConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaImageProcessorPil,
)

from focus_export.families.layout import Layout, bare_language_model, renamed
from focus_export.repository import Repository

if TYPE_CHECKING:
    from focus_export.families.base import Family

PROJECTOR, OWN_TOWER = "model.mm_projector.", "model.vision_tower."
NAMES = [
    (r"^(model\.vision_tower\.vision_tower\.)?(vision_model\.)?(?!model\.)", "model.vision_tower."),
    (r"^model\.mm_projector\.", "model.multi_modal_projector."),
    (r"projector\.0\.", "projector.linear_1."),
    (r"projector\.2\.", "projector.linear_2."),
]
TEXT_SIDE = ("text_model.", "text_projection.", "visual_projection.", "logit_scale")  # of CLIP


class Settings(Struct):
    """With the defaults of the authors' code."""

    hidden_size: int
    mm_vision_tower: str
    mm_vision_select_layer: int
    mm_vision_select_feature: Literal["patch", "cls_patch"] = "patch"
    mm_projector_type: Literal["linear", "mlp2x_gelu"] = "linear"
    image_aspect_ratio: Literal["square", "pad"] | None = None


class LinearLlava(LlavaForConditionalGeneration):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        widths = config.vision_config.hidden_size, config.text_config.hidden_size
        self.model.add_module("multi_modal_projector", torch.nn.Linear(*widths))


class OriginalLlava(Layout):
    has_language_model = False
    tower: Repository

    def __init__(self, family: "Family", repository: Repository, tower: str | None) -> None:
        self.repository = repository
        self.given = self.settings(Settings)
        beside = Path(repository.model, self.given.mm_vision_tower)
        named = str(beside) if beside.is_dir() else self.given.mm_vision_tower
        self.tower = Repository(tower or named, option="--vision-tower")
        super().__init__(family, repository)

    def read_config(self) -> Any:
        clip = self.tower.pretrained(AutoConfig)
        with_cls = self.given.mm_vision_select_feature == "cls_patch"
        return LlavaConfig(
            vision_config=getattr(clip, "vision_config", clip),
            text_config=bare_language_model(self.given.hidden_size),
            vision_feature_layer=self.given.mm_vision_select_layer,
            vision_feature_select_strategy="full" if with_cls else "default",
        )

    def model_class(self) -> Any:
        is_linear = self.given.mm_projector_type == "linear"
        return LinearLlava if is_linear else LlavaForConditionalGeneration

    def tensors(self) -> dict[str, torch.Tensor]:
        found = self.repository.tensors(lambda name: name.startswith((PROJECTOR, OWN_TOWER)))
        if not any(name.startswith(OWN_TOWER) for name in found):  # as a fine-tuned tower would be
            found |= self.tower.tensors(lambda name: not name.startswith(TEXT_SIDE))
        return {renamed(name, NAMES): tensor for name, tensor in found.items()}

    def image_processor(self) -> Any:
        if self.tower.has_image_processor():
            settings = self.tower.pretrained(LlavaImageProcessorPil).to_dict()
        else:
            settings = self.usual_processor(self.tower).to_dict()
        return self.padded(settings)

    def padded(self, settings: dict[str, Any]) -> Any:
        pads = self.given.image_aspect_ratio == "pad"
        return LlavaImageProcessorPil.from_dict(settings | {"do_pad": pads})
