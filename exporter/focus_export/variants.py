"""One tile under many recipes, in PyTorch. They share the layers before their masks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from focus_export import reference
from focus_export.families.base import Family
from focus_export.families.preparation import Inputs
from focus_export.staging import inclusive
from focus_runtime.manifest import Recipe
from focus_runtime.masking import Masking

Layers = tuple[int, int]


class Variants:
    def __init__(self, family: Family, model: Any) -> None:
        self._family, self._model = family, model
        self._layers, self._geometry = family.layers(model), family.geometry(model.config)

    @torch.inference_mode()
    def encode(self, inputs: Inputs, recipes: Sequence[Recipe | None]) -> list[Tensor]:
        """None is the unmodified model."""
        geometry, masked = self._geometry, [recipe for recipe in recipes if recipe]
        order = reference.TokenOrder(self._family, self._model, inputs)
        plain, received, states = self._measure(inputs, masked)
        tokens = len(next(iter(states.values())).flatten(0, -2)) if masked else 0

        @cache
        def measured(source: Layers) -> tuple[Tensor, Tensor]:
            importance = torch.stack([torch.cat(received[n]) for n in inclusive(source)]).mean(
                dim=0
            )
            features = states[source[1]].flatten(0, -2).float()
            return importance.cpu()[order.to_rows], features.cpu()[order.to_rows]

        @cache
        def picks(source: Layers) -> Tensor:
            """Greedy, so that the picks for a higher ratio are the first of these."""
            least = min(x.ratio for x in masked if (x.source_layers, x.strategy) == (source, "dpp"))
            return reference.select(*measured(source), Masking("dpp", least).count(tokens))

        def encode(recipe: Recipe) -> Tensor:
            masking, source = Masking(recipe.strategy, recipe.ratio), recipe.source_layers
            importance, features = measured(source)
            if recipe.strategy == "dpp":
                chosen = torch.isin(torch.arange(tokens), picks(source)[: masking.count(tokens)])
            else:
                chosen = reference.choose(importance, features, masking, geometry.has_cls)
            keep = reference.settle(chosen, importance, masking, geometry, order.columns)
            keep = keep[order.to_model].to(plain.device)
            focus = [self._layers[n] for n in inclusive(recipe.focus_layers)]
            with (
                _returning(self._layers[: source[1] + 1], states[source[1]]),
                reference.masking_in(focus, masking, geometry.width, lambda: keep),
            ):
                return self._run(inputs)

        return [encode(recipe) if recipe else plain for recipe in recipes]

    def _measure(
        self, inputs: Inputs, recipes: Sequence[Recipe]
    ) -> tuple[Tensor, dict[int, list[Tensor]], dict[int, Tensor]]:
        """The plain embeddings, and by layer the attention received and the states that leave."""
        received: dict[int, list[Tensor]] = {
            n: [] for x in recipes for n in inclusive(x.source_layers)
        }
        states: dict[int, Tensor] = {}

        def keep(number: int, _module: Any, _inputs: Any, hidden: Tensor) -> None:
            states[number] = hidden

        with ExitStack() as hooks:
            for number, sums in received.items():
                hooks.enter_context(reference.recording(self._layers[number], sums))
            for number in {recipe.source_layers[1] for recipe in recipes}:
                hooks.enter_context(
                    self._layers[number].register_forward_hook(partial(keep, number))
                )
            return self._run(inputs), received, states

    def _run(self, inputs: Inputs) -> Tensor:
        model = self._model
        given = {name: tensor.to(model.device) for name, tensor in inputs.items()}
        if self._geometry.window:  # which only the stock forward has
            return self._family.stock_features(model, given)[0]
        return self._family.embed(model, given["pixel_values"].to(model.dtype))[0]


@contextmanager
def _returning(layers: Sequence[Any], states: Tensor) -> Iterator[None]:
    for layer in layers:
        layer.forward = lambda *_, **__: states
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
