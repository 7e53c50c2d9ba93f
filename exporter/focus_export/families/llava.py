"""LLaVA-1.5: a CLIP tower and a two-layer projector."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import CLIPImageProcessorPil, LlavaImageProcessorPil

from focus_export.families.base import Family, Geometry
from focus_export.families.conversation import VICUNA, Conversation
from focus_export.families.layout import Layout
from focus_export.families.original_llava import OriginalLlava
from focus_export.repository import Repository
from focus_runtime import FocusError
from focus_runtime.preprocessing import Pad, Step


class Llava(Family):
    name = "llava"
    model_types: tuple[str, ...] = ("llava", "llava_llama")
    parts = ("vision_tower", "multi_modal_projector")
    has_cls = True
    conversation = Conversation(VICUNA.format("{image}\n{question}"), "<image>")

    def layout(self, repository: Repository, tower: str | None) -> Layout:
        if "mm_vision_tower" in repository.settings:
            return OriginalLlava(self, repository, tower)
        return Layout(self, repository)

    def geometry(self, config: Any) -> Geometry:
        if (kind := config.vision_config.model_type) != "clip_vision_model":
            raise FocusError(
                f"The {self.name} family reads a CLIP tower, and this checkpoint has a {kind}."
            )
        return super().geometry(config)

    def layers(self, model: Any) -> Sequence[Any]:
        return list(model.vision_tower.encoder.layers)

    def embed(self, model: Any, pixel_values: Tensor, *grid: Tensor) -> Tensor:
        config = model.config
        states = model.vision_tower(pixel_values, output_hidden_states=True).hidden_states
        features = states[config.vision_feature_layer]
        if config.vision_feature_select_strategy == "default":
            features = features[:, 1:]
        embeddings: Tensor = model.multi_modal_projector(features)
        return embeddings

    def default_processor(self, config: Any) -> Any:
        side = config.vision_config.image_size
        return CLIPImageProcessorPil(
            size={"shortest_edge": side}, crop_size={"height": side, "width": side}
        )

    def steps(self, processor: Any) -> tuple[Step, ...]:
        if isinstance(processor, LlavaImageProcessorPil) and processor.do_pad:
            return Pad(self.padding(processor)), *super().steps(processor)
        return super().steps(processor)

    def padding(self, processor: Any) -> tuple[int, int, int]:
        red, green, blue = (int(255 * mean) for mean in processor.image_mean)
        return red, green, blue


FAMILY = Llava()
