"""What an encoder family says about its checkpoints. The method is added by the passes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from focus_export.families.conversation import Conversation
from focus_export.families.layout import Layout
from focus_export.families.preparation import Inputs, Preparation
from focus_export.repository import Repository
from focus_runtime import FocusError


@dataclass(frozen=True)
class Geometry:
    depth: int
    live_depth: int  # the layers that reach the output
    tile_size: int  # with a `window`, the side of the smallest image
    patch_size: int
    width: int
    has_cls: bool
    registers: int = 0
    window: int = 0  # patches along each side, for an encoder that takes any size
    windowed_layers: tuple[int, ...] = ()


class Family(Preparation, ABC):
    """`model` is transformers' base model. docs/adding-a-family.md has an example."""

    name: str
    model_types: tuple[str, ...]
    parts: tuple[str, ...]  # the attributes of `model` that are exported
    has_cls: bool
    overflows_fp16 = False
    conversation: Conversation | None = None

    @abstractmethod
    def layers(self, model: Any) -> Sequence[Any]:
        """The encoder's layers."""

    def stock_features(self, model: Any, inputs: Inputs) -> Tensor:
        """`[1, output tokens, output width]`, through transformers' own `get_image_features`."""
        features = model.get_image_features(**inputs, return_dict=True).pooler_output
        return features if isinstance(features, Tensor) else torch.stack(list(features))

    def embed(self, model: Any, pixel_values: Tensor, *grid: Tensor) -> Tensor:
        """The same for `[tiles, 3, side, side]`, in a form that traces to a plain graph."""
        return self.stock_features(model, {"pixel_values": pixel_values})

    def entries(self, arguments: Mapping[str, Any]) -> list[Inputs]:
        """The arguments of `get_image_features`, cut into one for each entry of its result."""
        return self.inputs(arguments)

    def pooled(self, entries: list[Tensor]) -> Any:
        """That result's `pooler_output`."""
        return entries

    def geometry(self, config: Any) -> Geometry:
        tower = config.vision_config
        depth = tower.num_hidden_layers
        # Some configs give each as a pair.
        side, patch = (int(np.max(x)) for x in (tower.image_size, tower.patch_size))
        # Hidden state 0 precedes every layer.
        last = getattr(config, "vision_feature_layer", -1)
        if not isinstance(last, int):
            raise FocusError(f"This checkpoint joins layers {last}, and export reads only one.")
        return Geometry(depth, last % (depth + 1), side, patch, tower.hidden_size, self.has_cls)

    def layout(self, repository: Repository, tower: str | None) -> Layout:
        """`tower` is the user's --vision-tower."""
        return Layout(self, repository)

    def default_processor(self, config: Any) -> Any:
        """The family's published image processor, for a checkpoint that has none."""
        raise FocusError(
            "This checkpoint has no image processor. Add its preprocessor_config.json."
        )

    def token_order(self, model: Any, inputs: Inputs) -> Tensor | None:
        """Each token's place in row order, if transformers holds them in another."""
        return None

    def exports(self, tensor: str) -> bool:
        return tensor.removeprefix("model.").split(".")[0] in self.parts
