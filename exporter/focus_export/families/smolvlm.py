"""SmolVLM: a SigLIP tower on square tiles, a pixel shuffle and a linear projector."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers import Idefics3ImageProcessorPil

from focus_export.families.base import Family
from focus_export.families.conversation import Conversation
from focus_export.families.preparation import Inputs
from focus_runtime import FocusError
from focus_runtime.pieces import TileMarks
from focus_runtime.preprocessing import Align, Fit, Step, Stretch

TILES_PER_SIDE = 4
LONGEST_SIDE = 4096  # transformers' own cap
AROUND = "<fake_token_around_image>"
WHOLE = AROUND + "<global-img>"


class SmolVlm(Family):
    name = "smolvlm"
    model_types = ("idefics3", "smolvlm")
    parts = ("vision_model", "connector")
    has_cls = False
    conversation = Conversation(
        "<|im_start|>User:{image}{question}<end_of_utterance>\nAssistant:",
        "<image>",
        tiles=TileMarks(AROUND + "<row_{row}_col_{column}>", "\n", "\n" + WHOLE, WHOLE),
        end=AROUND,
    )

    def layers(self, model: Any) -> Sequence[Any]:
        return list(model.vision_model.encoder.layers)

    def embed(self, model: Any, pixel_values: Tensor, *grid: Tensor) -> Tensor:
        # Tiles are never padded, so positions are 0 to N-1. The tower's own forward derives them
        # from floats, which goes wrong in half precision.
        tower = model.vision_model
        patches = tower.embeddings.patch_embedding(pixel_values).flatten(2).transpose(1, 2)
        hidden = tower.encoder(patches + tower.embeddings.position_embedding.weight)
        embeddings: Tensor = model.connector(tower.post_layernorm(hidden.last_hidden_state))
        return embeddings

    def stock_features(self, model: Any, inputs: Inputs) -> Tensor:
        return super().stock_features(model, {"pixel_values": inputs["pixel_values"][None]})

    def entries(self, arguments: Mapping[str, Any]) -> list[Inputs]:
        """One for each prompt, without the tiles of zeros that pad it."""
        pixels, mask = arguments["pixel_values"], arguments.get("pixel_attention_mask")
        is_real = pixels.flatten(2).any(dim=2)
        if mask is not None and not mask[is_real].all():
            raise FocusError("The engine takes whole tiles, and pixel_attention_mask pads one.")
        return [{"pixel_values": tiles[real]} for tiles, real in zip(pixels, is_real, strict=True)]

    def default_processor(self, config: Any) -> Any:
        side = config.vision_config.image_size
        return Idefics3ImageProcessorPil(
            size={"longest_edge": TILES_PER_SIDE * side}, max_image_size={"longest_edge": side}
        )

    def limit_tiles(self, processor: Any, max_tiles: int) -> None:
        per_side = math.isqrt(max_tiles - 1)  # one tile is the overview
        if per_side < 2:
            processor.do_image_splitting = False
        else:
            longest = per_side * processor.max_image_size["longest_edge"]
            longest = min(longest, processor.size.longest_edge)
            processor.size = replace(processor.size, longest_edge=longest)

    def steps(self, processor: Any) -> tuple[Step, ...]:
        side = processor.max_image_size["longest_edge"]
        fit = Fit(min(processor.size.longest_edge, LONGEST_SIDE))
        return fit, Align(side) if processor.do_image_splitting else Stretch(side)


FAMILY = SmolVlm()
