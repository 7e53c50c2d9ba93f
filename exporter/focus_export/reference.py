"""Focus masking, stated plainly in PyTorch on stock transformers: what engines must equal."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from focus_export.families.base import Family, Geometry
from focus_export.families.preparation import Inputs
from focus_export.staging import inclusive
from focus_runtime.manifest import Recipe
from focus_runtime.masking import Masking

SPENT = 1e-4
# Both only bound the memory that a large image takes.
MAX_KERNEL = 4096
QUERY_CHUNK = 1024


def select(importance: Tensor, features: Tensor, count: int) -> Tensor:
    """Greedy MAP on `diag(q) S diag(q)` for one tile: `count` tokens, in the order picked."""
    unit = torch.nn.functional.normalize(features, dim=1, eps=1e-30)
    scaled = importance[:, None] * unit
    whole = importance.square() * unit.any(dim=1)
    gains = whole.clone()
    factor = scaled.new_zeros(min(count, features.shape[1]), len(importance))
    kernel = scaled @ scaled.T if len(scaled) <= MAX_KERNEL else None
    picks: list[int] = []
    for step in range(len(factor)):
        unspent = torch.where(gains > SPENT * whole, gains, 0)
        pick = int(unspent.argmax())  # the first of equals
        if unspent[pick] == 0:
            break
        picks.append(pick)
        row = scaled @ scaled[pick] if kernel is None else kernel[pick]
        factor[step] = (row - factor[:step, pick] @ factor[:step]) / gains[pick].sqrt()
        gains -= factor[step].square()
        gains[pick] = 0
    by_importance = importance.argsort(descending=True, stable=True)
    chosen = torch.tensor(picks, dtype=torch.long)
    return torch.cat([chosen, by_importance[~torch.isin(by_importance, chosen)]])[:count]


def choose(importance: Tensor, features: Tensor, masking: Masking, has_cls: bool) -> Tensor:
    """One tile's selection, as a mask."""
    count = masking.count(len(importance))
    if masking.strategy == "dpp":
        picks = select(importance, features, count)
    else:
        rank = importance.clone()
        if has_cls and masking.strategy == "value-mean":
            rank[0] = torch.inf
        picks = rank.argsort(descending=True, stable=True)[:count]
    return torch.isin(torch.arange(len(importance)), picks)


def settle(
    selected: Tensor, importance: Tensor, masking: Masking, geometry: Geometry, columns: int
) -> Tensor:
    """The tokens that are kept. `columns` is the image's width in patches, if it has windows."""
    keep = selected ^ masking.invert
    keep[0] |= geometry.has_cls
    if geometry.window and masking.strategy != "value-mean":
        for band in torch.arange(len(keep)).view(-1, columns).split(geometry.window):
            for window in (part.flatten() for part in band.split(geometry.window, dim=1)):
                if not keep[window].any():
                    keep[window[importance[window].argmax()]] = True
    return keep


@dataclass
class Masked:
    """One tile's, with tokens in row order."""

    importance: Tensor  # [tokens]
    features: Tensor  # [tokens, width]
    keep: Tensor  # [tokens]
    embeddings: Tensor  # [output tokens, output width]


@torch.inference_mode()
def encode_stock(family: Family, model: Any, inputs: Inputs) -> Tensor:
    return family.stock_features(model, inputs)[0]


@torch.inference_mode()
def encode_masked(
    family: Family,
    model: Any,
    inputs: Inputs,
    recipe: Recipe,
    masking: Masking,
    selected: Tensor | None = None,
    selection_type: torch.dtype = torch.float64,
) -> Masked:
    """`selected` is a caller's own mask."""
    layers, geometry = family.layers(model), family.geometry(model.config)
    source = [layers[number] for number in inclusive(recipe.source_layers)]
    focus = [layers[number] for number in inclusive(recipe.focus_layers)]
    order = TokenOrder(family, model, inputs)
    received: list[Tensor] = []
    found: dict[str, Tensor] = {}

    def decide(_module: Any, _inputs: Any, hidden: Tensor) -> None:
        importance = torch.cat(received).view(len(source), -1).mean(dim=0)[order.to_rows]
        features = hidden.flatten(0, -2)[order.to_rows]
        exact = importance.to(selection_type), features.to(selection_type)
        chosen = choose(*exact, masking, geometry.has_cls) if selected is None else selected
        keep = settle(chosen, importance, masking, geometry, order.columns)
        found.update(importance=importance, features=features, keep=keep)

    with ExitStack() as hooks:
        for layer in source:
            hooks.enter_context(recording(layer, received))
        hooks.enter_context(source[-1].register_forward_hook(decide))
        with masking_in(focus, masking, geometry.width, lambda: found["keep"][order.to_model]):
            embeddings = encode_stock(family, model, inputs)
    return Masked(**found, embeddings=embeddings)


class TokenOrder:
    """Between row order and transformers' own, for one tile."""

    def __init__(self, family: Family, model: Any, inputs: Inputs) -> None:
        order = family.token_order(model, inputs)
        self.to_model = slice(None) if order is None else order
        self.to_rows = slice(None) if order is None else order.argsort()
        self.columns = 0 if order is None else int(inputs["image_grid_thw"][0, 2])


def recording(layer: Any, received: list[Tensor]) -> AbstractContextManager[None]:
    """Appends the attention that each token receives in `layer`, window by window."""

    def record(query: Tensor, key: Tensor, value: Tensor, scale: float, _span: slice) -> Tensor:
        sums, mixed = [], []
        for chunk in query.split(QUERY_CHUNK, dim=2):
            weights = (chunk @ key.mT * scale).softmax(dim=-1)
            sums.append(weights[0].sum(dim=1, dtype=torch.float32).mean(dim=0))
            mixed.append(weights @ value)
        received.append(torch.stack(sums).sum(dim=0))
        return torch.cat(mixed, dim=2)

    return _attending(attention_of(layer), record)


@contextmanager
def masking_in(
    layers: Sequence[Any], masking: Masking, width: int, keep: Callable[[], Tensor]
) -> Iterator[None]:
    """`keep` is called once the source layers have run."""

    def hide(query: Tensor, key: Tensor, value: Tensor, scale: float, span: slice) -> Tensor:
        offset = -torch.inf if masking.logit_shift is None else float(masking.logit_shift)
        bias = torch.where(keep()[span], 0, offset).to(query.dtype)
        return scaled_dot_product_attention(query, key, value, bias[None], scale=scale)

    def average(_module: Any, _inputs: Any, projected: Tensor) -> None:
        values = projected.flatten(0, -2)[:, -width:]  # the last third, if it makes all
        values[~keep()] = values.mean(dim=0)

    with ExitStack() as hooks:
        for attention in map(attention_of, layers):
            if masking.strategy == "value-mean":
                values = attention.v_proj if hasattr(attention, "v_proj") else attention.qkv
                hooks.enter_context(values.register_forward_hook(average))
            else:
                hooks.enter_context(_attending(attention, hide))
        yield


def attention_of(layer: Any) -> Any:
    return next(part for part in layer.children() if type(part).__name__.endswith("Attention"))


@contextmanager
def _attending(attention: Any, attend: Callable[..., Tensor]) -> Iterator[None]:
    """Have one layer call `attend`, once for each window in turn, with that window's span."""
    end = 0

    def call(query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        nonlocal end
        end += query.shape[2]
        return attend(query, key, value, scaling, slice(end - query.shape[2], end))

    shared = attention.config
    attention.config, attention.attend = copy.copy(shared), call
    attention.config._attn_implementation = "focus_reference"
    try:
        yield
    finally:
        attention.config = shared
        del attention.attend


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    return module.attend(query, key, value, scaling).transpose(1, 2).contiguous(), None


AttentionInterface.register("focus_reference", _dispatch)
