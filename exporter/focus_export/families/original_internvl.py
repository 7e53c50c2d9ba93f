"""InternVL's own layout, read into transformers' classes. Its remote code is never run."""

from functools import cached_property
from typing import Any, Literal

import torch
from msgspec import Struct
from transformers import InternVLConfig

from focus_export.families.layout import Layout, bare_language_model, renamed
from focus_runtime import FocusError

NAMES = [
    (r"^vision_model\.", "model.vision_tower."),
    (r"\.layers\.", ".layer."),
    (r"\.class_embedding$", ".cls_token"),
    (r"\.position_embedding$", ".position_embeddings"),
    (r"\.patch_embedding\.", ".patch_embeddings.projection."),
    (r"\.attn\.proj\.", ".attn.projection_layer."),
    (r"\.attn\.", ".attention."),
    (r"\.ls(\d)$", r".lambda_\1"),
    (r"\.norm1\.", ".layernorm_before."),
    (r"\.norm2\.", ".layernorm_after."),
    (r"^mlp1\.", "model.multi_modal_projector."),
    (r"projector\.0\.", "projector.layer_norm."),
    (r"projector\.1\.", "projector.linear_1."),
    (r"projector\.3\.", "projector.linear_2."),
]


class Tower(Struct):
    """Here and below, the defaults are those of the authors' code."""

    hidden_size: int = 3200
    intermediate_size: int = 12800
    num_hidden_layers: int = 48
    num_attention_heads: int = 25
    image_size: int = 224
    patch_size: int = 14
    qkv_bias: bool = False
    qk_normalization: bool = True
    hidden_act: str = "gelu"
    norm_type: Literal["layer_norm", "rms_norm"] = "rms_norm"
    layer_norm_eps: float = 1e-6


class Language(Struct):
    hidden_size: int


class Settings(Struct):
    vision_config: Tower
    llm_config: Language
    select_layer: int = -1
    force_image_size: int | None = None
    downsample_ratio: float = 0.5
    ps_version: str = "v1"
    pad2square: bool = False
    dynamic_image_size: bool = False
    use_thumbnail: bool = False
    min_dynamic_patch: int = 1
    max_dynamic_patch: int = 6


class OriginalInternVl(Layout):
    has_language_model = False

    @cached_property
    def given(self) -> Settings:
        return self.settings(Settings)

    @property
    def has_usual_conversation(self) -> bool:
        return self.repository.settings.get("template") in (None, "internvl2_5")

    def read_config(self) -> Any:
        given, tower = self.given, self.given.vision_config
        unlike = {
            "ps_version": given.ps_version != "v2",
            "pad2square": given.pad2square,
            "use_thumbnail": given.dynamic_image_size and not given.use_thumbnail,
            "force_image_size": given.force_image_size not in (None, tower.image_size),
        }
        for key in filter(unlike.get, unlike):
            raise FocusError(
                f"{self.repository.model} has {key} {getattr(given, key)!r}, which InternVL2.5's "
                "checkpoints do not. Export reads their layout, and transformers' -hf one."
            )
        vision = {name: getattr(tower, name) for name in tower.__struct_fields__}
        vision |= {"attention_bias": tower.qkv_bias, "use_qk_norm": tower.qk_normalization}
        return InternVLConfig(
            vision_config=vision,
            text_config=bare_language_model(given.llm_config.hidden_size),
            downsample_ratio=given.downsample_ratio,
            vision_feature_layer=given.select_layer,
        )

    def tensors(self) -> dict[str, torch.Tensor]:
        found = self.repository.tensors(lambda name: name.startswith(("vision_model.", "mlp1.")))
        tensors = {renamed(name, NAMES): tensor for name, tensor in found.items()}
        for name in [name for name in tensors if ".qkv." in name]:
            for kind, part in zip("qkv", tensors.pop(name).tensor_split(3), strict=True):
                tensors[name.replace("qkv", f"{kind}_proj")] = part
        return tensors

    def image_processor(self) -> Any:
        """The checkpoint's own file describes a centre crop that its code never uses."""
        processor, given = self.family.default_processor(self.config), self.given
        limits = (given.min_dynamic_patch, given.max_dynamic_patch)
        processor.min_patches, processor.max_patches = (
            limits if given.dynamic_image_size else (1, 1)
        )
        return processor
