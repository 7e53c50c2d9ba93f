"""What an encoder family says about its checkpoints. The method is added by the passes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from focus_runtime.preprocessing import Step


class Family(ABC):
    """`model` is transformers' base model, and `pixel_values` is `[tiles, 3, side, side]`."""

    name: str
    model_types: tuple[str, ...]
    parts: tuple[str, ...]  # the attributes of `model` that are exported
    has_cls: bool

    def live_depth(self, config: Any) -> int:
        """How many of the encoder's layers reach the output."""
        return int(config.vision_config.num_hidden_layers)

    @abstractmethod
    def layers(self, model: Any) -> Sequence[Any]:
        """The encoder's layers, each with a `self_attn`."""

    @abstractmethod
    def embed(self, model: Any, pixel_values: Tensor) -> Tensor:
        """`[tiles, output tokens, output width]`, in a form that traces to a plain graph."""

    @abstractmethod
    def stock_features(self, model: Any, pixel_values: Tensor) -> Sequence[Tensor]:
        """The same through transformers' own `get_image_features`."""

    @abstractmethod
    def default_processor(self, config: Any) -> Any:
        """The family's published image processor, for a checkpoint that has none."""

    def limit_tiles(self, processor: Any, max_tiles: int) -> None:  # noqa: B027
        """Change an image processor so that it makes at most `max_tiles`, overview included."""

    @abstractmethod
    def steps(self, processor: Any) -> tuple[Step, ...]:
        """The image processor's geometry."""
