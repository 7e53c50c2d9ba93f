"""The settings to try, in an order of which any start covers every choice evenly."""

import random
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import product
from typing import TypeVar

from msgspec.structs import replace

from focus_calibration.recipes import Layers, choose_recipe
from focus_runtime import FocusError
from focus_runtime.bundle import Uvc, check_strength
from focus_runtime.manifest import Recipe, Strategy

Choice = TypeVar("Choice", bound=tuple[Hashable, ...])

STARTS = (3 / 12, 5 / 12, 7 / 12, 9 / 12)  # of the focus layers, as shares of the depth
LENGTHS = (0.2, 0.35)
RATIOS = (0.2, 0.35, 0.5, 0.65)
STRATEGIES: tuple[Strategy, ...] = ("dpp", "topk", "value-mean")
HEADS = (8, 16, 32, 64)
STRENGTHS = (5.0, 10.0, 20.0, 40.0, 80.0)


def recipes(
    own: Recipe,
    depth: int,
    focus_layers: Sequence[Layers] | None = None,
    ratios: Sequence[float] | None = None,
    strategies: Sequence[Strategy] | None = None,
) -> list[Recipe]:
    """The folder's `own` comes first. Others have as many source layers, just before the focus."""
    starts = [max(round(share * depth), 1) for share in STARTS]
    usual = [
        (x, min(x + max(round(n * depth), 1), depth) - 1)
        for x in starts
        for n in LENGTHS
        if x < depth
    ]
    span = own.source_layers[1] - own.source_layers[0] + 1
    first = own.focus_layers, own.ratio, own.strategy
    choices = (
        focus_layers or [first[0], *usual],
        ratios or [first[1], *RATIOS],
        strategies or STRATEGIES,
    )
    found = []
    for focus, ratio, strategy in _evenly(list(product(*choices)), first):
        if focus[0] < 1:
            raise FocusError("--focus-layers start from 1, as the mask comes from earlier layers.")
        source = own.source_layers if focus == first[0] else (max(focus[0] - span, 0), focus[0] - 1)
        found.append(
            choose_recipe(
                "",
                depth,
                depth,
                source_layers=source,
                focus_layers=focus,
                strategy=strategy,
                ratio=ratio,
            )
        )
    if not (found := [recipe for recipe in found if recipe.ratio]):
        raise FocusError("A ratio of 0 is the unmodified model. Give --ratios another.")
    return found


def shifts(
    own: Uvc, heads: Sequence[int] | None = None, strengths: Sequence[float] | None = None
) -> list[Uvc]:
    """A scale's heads are in order of merit, so fewer need no new ranking."""
    most = max(len(scale.heads) for scale in own.scales)
    if heads and max(heads) > most:
        raise FocusError(
            f"The bundle has {most} heads, not {max(heads)}. Calibrate one with more --heads."
        )
    counts = heads or [min(count, most) for count in HEADS]
    choices = list(product(counts, map(check_strength, strengths or [own.strength, *STRENGTHS])))
    return [
        Uvc(strength, tuple(replace(scale, heads=scale.heads[:count]) for scale in own.scales))
        for count, strength in _evenly(choices, (most, own.strength))
    ]


def _evenly(choices: Sequence[Choice], first: object) -> list[Choice]:
    """Each next one is made of the values that have been used least."""
    left = list(dict.fromkeys(choices))
    random.Random(0).shuffle(left)
    left.sort(key=lambda choice: choice != first)
    used: Counter[tuple[int, Hashable]] = Counter()
    ordered = []
    while left:
        ordered.append(min(left, key=lambda choice: sum(used[x] for x in enumerate(choice))))
        left.remove(ordered[-1])
        used.update(enumerate(ordered[-1]))
    return ordered
