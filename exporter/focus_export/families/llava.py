"""LLaVA-1.5 in transformers' layout: a CLIP tower and a two-layer projector."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import CLIPImageProcessorPil, LlavaImageProcessorPil

from focus_export.families.base import Family
from focus_runtime import FocusError
from focus_runtime.preprocessing import Cover, Pad, Step, Stretch


class Llava(Family):
    name = "llava"
    model_types = ("llava",)
    parts = ("vision_tower", "multi_modal_projector")
    has_cls = True

    def live_depth(self, config: Any) -> int:
        if hasattr(config, "mm_vision_tower"):
            raise FocusError(
                "This checkpoint is in LLaVA's original layout. Give --model its conversion for "
                "transformers, such as llava-hf/llava-1.5-7b-hf."
            )
        tower, layer = config.vision_config, config.vision_feature_layer
        if tower.model_type != "clip_vision_model" or not isinstance(layer, int):
            raise FocusError(
                "The llava family reads one layer of a CLIP tower, as LLaVA-1.5 does. This "
                f"checkpoint reads layer {layer} of a {tower.model_type}."
            )
        return int(layer % (tower.num_hidden_layers + 1))  # hidden state 0 precedes every layer

    def layers(self, model: Any) -> Sequence[Any]:
        return list(model.vision_tower.encoder.layers)

    def embed(self, model: Any, pixel_values: Tensor) -> Tensor:
        config = model.config
        states = model.vision_tower(pixel_values, output_hidden_states=True).hidden_states
        features = states[config.vision_feature_layer]
        if config.vision_feature_select_strategy == "default":
            features = features[:, 1:]
        embeddings: Tensor = model.multi_modal_projector(features)
        return embeddings

    def stock_features(self, model: Any, pixel_values: Tensor) -> Sequence[Tensor]:
        return list(model.get_image_features(pixel_values, return_dict=True).pooler_output)

    def default_processor(self, config: Any) -> Any:
        side = config.vision_config.image_size
        return CLIPImageProcessorPil(
            size={"shortest_edge": side}, crop_size={"height": side, "width": side}
        )

    def steps(self, processor: Any) -> tuple[Step, ...]:
        size, crop = processor.size, processor.crop_size
        steps: tuple[Step, ...] = ()
        if isinstance(processor, LlavaImageProcessorPil) and processor.do_pad:
            red, green, blue = (int(255 * mean) for mean in processor.image_mean)
            steps = (Pad((red, green, blue)),)
        crop_side = crop.height if processor.do_center_crop and crop.height == crop.width else 0
        if crop_side and (size.shortest_edge or 0) >= crop_side and not size.longest_edge:
            return (*steps, Cover(size.shortest_edge, crop_side))
        is_square = size.height and size.height == size.width
        if is_square and (not processor.do_center_crop or crop_side == size.height):
            return (*steps, Stretch(size.height))
        raise FocusError(
            "This checkpoint's image processor neither crops the centre nor resizes to a square, "
            "so it is not LLaVA-1.5's. Check its preprocessor_config.json."
        )


FAMILY = Llava()
