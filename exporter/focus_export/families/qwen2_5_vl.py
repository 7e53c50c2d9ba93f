"""Qwen2.5-VL: a whole image at its own size, rotary positions, windows, and a patch merger."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Qwen2VLImageProcessorPil
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision
from transformers.vision_utils import get_vision_position_ids, get_vision_window_index

from focus_export.families.base import Family, Geometry
from focus_export.families.conversation import CHAT_ML, Conversation
from focus_export.families.preparation import Inputs
from focus_runtime import FocusError
from focus_runtime.preprocessing import LONGEST_AREA_SIDE, MAX_AREA, Area, Step


class Qwen(Family):
    name = "qwen2.5-vl"
    model_types = ("qwen2_5_vl",)
    parts = ("visual",)
    has_cls = False
    overflows_fp16 = True
    conversation = Conversation(
        CHAT_ML.format(
            "You are a helpful assistant.", "<|vision_start|>{image}<|vision_end|>{question}"
        ),
        "<|image_pad|>",
    )

    def geometry(self, config: Any) -> Geometry:
        tower = config.vision_config
        depth, merge = tower.depth, tower.spatial_merge_size
        side = merge * tower.patch_size
        return Geometry(
            *(depth, depth, side, tower.patch_size, tower.hidden_size, self.has_cls),
            window=tower.window_size // side * merge,
            windowed_layers=tuple(n for n in range(depth) if n not in tower.fullatt_block_indexes),
        )

    def layers(self, model: Any) -> Sequence[Any]:
        return list(model.visual.blocks)

    def embed(self, model: Any, pixel_values: Tensor, *grid: Tensor) -> Tensor:
        """Takes `[1, patches, 3, side, side]` in row order, and attends over all of them.

        transformers' forward does not trace, as it sorts tokens by window. A pass adds the windows.
        """
        tower, columns = model.visual, grid[0][1]
        places = torch.arange(pixel_values.shape[1], dtype=torch.int32)
        # Tables, because half precision cannot hold a position times a frequency.
        positions = torch.arange(LONGEST_AREA_SIDE // tower.patch_size)
        angles = positions[:, None] * tower.rotary_emb.inv_freq
        cos, sin = (
            torch.cat([functional.embedding(x, table) for x in _divmod(places, columns)] * 2, -1)
            for table in (angles.cos(), angles.sin())
        )
        # A still image is the same frame twice.
        hidden = pixel_values.flatten(2) @ tower.patch_embed.proj.weight.sum(2).flatten(1).T
        for block in tower.blocks:
            attention = block.attn
            query, key, value = (
                part.unflatten(2, (attention.num_heads, -1))
                for part in attention.qkv(block.norm1(hidden)).chunk(3, 2)
            )
            query, key = apply_rotary_pos_emb_vision(query, key, cos, sin)
            query, key, value = (x.transpose(1, 2) for x in (query, key, value))
            mixed = functional.scaled_dot_product_attention(query, key, value)
            hidden = hidden + attention.proj(mixed.transpose(1, 2).flatten(2))
            hidden = hidden + block.mlp(block.norm2(hidden))

        merge = tower.spatial_merge_size
        square, corner = _divmod(places, merge * merge)
        (down, right), (y, x) = _divmod(square, _divmod(columns, merge)[0]), _divmod(corner, merge)
        by_square = (down * merge + y) * columns + right * merge + x
        embeddings: Tensor = tower.merger(hidden.index_select(1, by_square))
        return embeddings[None]

    def default_processor(self, config: Any) -> Any:
        return Qwen2VLImageProcessorPil(min_pixels=3136, max_pixels=12_845_056)

    def limit_pixels(self, processor: Any, max_pixels: int) -> None:
        least = (processor.patch_size * processor.merge_size) ** 2
        if not least <= max_pixels <= MAX_AREA:
            raise FocusError(f"--max-pixels is from {least} to {MAX_AREA}, not {max_pixels}.")
        min_pixels = min(processor.size.shortest_edge, max_pixels)
        processor.size = replace(processor.size, shortest_edge=min_pixels, longest_edge=max_pixels)

    def steps(self, processor: Any) -> tuple[Step, ...]:
        size = processor.size  # its "edges" are areas
        side = processor.patch_size * processor.merge_size
        return (Area(side, size.shortest_edge, size.longest_edge),)

    def inputs(self, batch: Mapping[str, Tensor]) -> list[Inputs]:
        return [dict(batch)]

    def entries(self, arguments: Mapping[str, Any]) -> list[Inputs]:
        grids = arguments["image_grid_thw"].cpu()
        images = arguments["pixel_values"].split(grids.prod(dim=1).tolist())
        return [
            {"pixel_values": x, "image_grid_thw": grid[None]}
            for x, grid in zip(images, grids, strict=True)
        ]

    def squares(
        self, processor: Any, batch: Mapping[str, Tensor]
    ) -> tuple[Tensor, tuple[int, int]]:
        side, grid = processor.patch_size, batch["image_grid_thw"]
        patches = batch["pixel_values"].unflatten(1, (3, -1, side, side))[:, :, 0]
        in_rows = patches[_places(grid, processor.merge_size).argsort()].permute(0, 2, 3, 1)
        return in_rows[None], (int(grid[0, 1]), int(grid[0, 2]))

    def token_order(self, model: Any, inputs: Inputs) -> Tensor:
        tower, grid = model.visual, inputs["image_grid_thw"]
        merge = tower.spatial_merge_size
        squares, _ = get_vision_window_index(grid, merge, tower.window_size, tower.patch_size)
        return _places(grid, merge).view(-1, merge * merge)[squares].flatten()


def _divmod(value: Tensor, by: Tensor | int) -> tuple[Tensor, Tensor]:
    whole = value // by  # a truncating division would trace to floats, which bf16 rounds
    return whole, value - whole * by


def _places(grid: Tensor, merge: int) -> Tensor:
    """The place in row order of each patch that the processor gives."""
    row, column = get_vision_position_ids(grid, merge).T
    return torch.add(row * grid[0, 2], column)


FAMILY = Qwen()
