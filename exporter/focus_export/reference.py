"""Focus masking, stated plainly in PyTorch on stock transformers: what engines must equal."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from focus_export.families.base import Family
from focus_export.staging import inclusive
from focus_runtime.manifest import Recipe

SPENT = 1e-4


def select(importance: Tensor, features: Tensor, count: int) -> Tensor:
    """Greedy MAP on `diag(q) S diag(q)` for one tile: `count` tokens, in the order picked."""
    unit = torch.nn.functional.normalize(features, dim=1, eps=1e-30)
    scaled = importance[:, None] * unit
    whole = importance.square() * unit.any(dim=1)
    gains = whole.clone()
    factor = scaled.new_zeros(min(count, features.shape[1]), len(importance))
    kernel = scaled @ scaled.T
    picks: list[int] = []
    for step in range(len(factor)):
        unspent = torch.where(gains > SPENT * whole, gains, 0)
        pick = int(unspent.argmax())  # the first of equals
        if unspent[pick] == 0:
            break
        picks.append(pick)
        factor[step] = (kernel[pick] - factor[:step, pick] @ factor[:step]) / gains[pick].sqrt()
        gains -= factor[step].square()
        gains[pick] = 0
    by_importance = importance.argsort(descending=True, stable=True)
    chosen = torch.tensor(picks, dtype=torch.long)
    return torch.cat([chosen, by_importance[~torch.isin(by_importance, chosen)]])[:count]


def keep_mask(picks: Tensor, tokens: int, has_cls: bool) -> Tensor:
    keep = torch.zeros(tokens, dtype=torch.bool)
    keep[picks] = True
    keep[0] |= has_cls
    return keep


@dataclass
class Masked:
    importance: Tensor  # [tiles, tokens]
    features: Tensor  # [tiles, tokens, width]
    keep: Tensor  # [tiles, tokens]
    embeddings: Tensor  # [tiles, output tokens, output width]


@torch.inference_mode()
def encode_stock(family: Family, model: Any, pixel_values: Tensor) -> Tensor:
    features = torch.cat(list(family.stock_features(model, pixel_values)))
    return features.reshape(len(pixel_values), -1, features.shape[-1])


@torch.inference_mode()
def encode_masked(
    family: Family,
    model: Any,
    pixel_values: Tensor,
    recipe: Recipe,
    count: int,
    selection_type: torch.dtype = torch.float64,
) -> Masked:
    layers = family.layers(model)
    source = [layers[number] for number in inclusive(recipe.source_layers)]
    received: list[Tensor] = []
    found: dict[str, Tensor] = {}

    def record(_module: Any, _inputs: Any, outputs: tuple[Tensor, Tensor]) -> None:
        received.append(outputs[1].sum(dim=2, dtype=torch.float32).mean(dim=1))

    def choose(_module: Any, _inputs: Any, features: Tensor) -> None:
        importance = torch.stack(received).mean(dim=0)
        keep = [
            keep_mask(select(q, f, count), len(q), family.has_cls)
            for q, f in zip(importance.to(selection_type), features.to(selection_type), strict=True)
        ]
        found.update(importance=importance, features=features, keep=torch.stack(keep))

    def hide(_module: Any, inputs: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        bias = torch.where(found["keep"], 0, -torch.inf).to(pixel_values.dtype)
        return inputs, options | {"attention_mask": bias[:, None, None]}

    with ExitStack() as hooks:
        for layer in source:
            hooks.callback(_give_probabilities(layer.self_attn))
            hooks.enter_context(layer.self_attn.register_forward_hook(record))
        hooks.enter_context(source[-1].register_forward_hook(choose))
        for number in inclusive(recipe.focus_layers):
            attention = layers[number].self_attn
            hooks.enter_context(attention.register_forward_pre_hook(hide, with_kwargs=True))
        embeddings = encode_stock(family, model, pixel_values)
    return Masked(**found, embeddings=embeddings)


def _give_probabilities(attention: Any) -> Callable[[], None]:
    """Switch one layer to eager attention, which returns them. Returns the way back."""
    shared = attention.config
    attention.config = copy.copy(shared)
    attention.config._attn_implementation = "eager"
    return lambda: setattr(attention, "config", shared)
