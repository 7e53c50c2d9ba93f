"""How images are prepared: a transformers image processor, restated as the runtime's steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from focus_runtime import FocusError
from focus_runtime.preprocessing import Cover, Step, Stretch, Tiles

Inputs = dict[str, torch.Tensor]  # one tile, as the source model takes it


class Preparation:
    """The defaults suit a processor that makes one square tile."""

    def steps(self, processor: Any) -> tuple[Step, ...]:
        """The image processor's geometry."""
        size, crop = processor.size, processor.crop_size
        crops = processor.do_center_crop
        crop_side = crop.height if crops and crop.height == crop.width else 0
        if crop_side and (size.shortest_edge or 0) >= crop_side and not size.longest_edge:
            return (Cover(size.shortest_edge, crop_side),)
        if size.height and size.height == size.width and (not crops or crop_side == size.height):
            return (Stretch(size.height),)
        raise FocusError(
            "This image processor neither scales the short side and crops the centre, nor resizes "
            "to a square. Check its preprocessor_config.json."
        )

    def limit_tiles(self, processor: Any, max_tiles: int) -> None:
        """Change an image processor so that it makes at most `max_tiles`, overview included."""

    def limit_pixels(self, processor: Any, max_pixels: int) -> None:
        raise FocusError("This encoder's tiles have one size, so --max-pixels does not apply.")

    def inputs(self, batch: Mapping[str, torch.Tensor]) -> list[Inputs]:
        """The processor's output for one image, a tile at a time."""
        return [{"pixel_values": tile} for tile in batch["pixel_values"].flatten(0, -4).split(1)]

    def squares(
        self, processor: Any, batch: Mapping[str, torch.Tensor]
    ) -> tuple[torch.Tensor, tuple[int, int]]:
        """The same in the engine's order, and its grid, which for square tiles is unused."""
        return batch["pixel_values"].flatten(0, -4).permute(0, 2, 3, 1), (1, 1)

    def levels(self, processor: Any, batch: Mapping[str, torch.Tensor]) -> Tiles:
        """From a batch that is not normalised."""
        squares, grid = self.squares(processor, batch)
        return Tiles(squares.numpy().astype(np.uint8), grid)
