"""What one call asks of the method, and the checks on it. docs/method.md has the strategies."""

import math
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import get_args

import numpy as np

from focus_runtime.errors import FocusError
from focus_runtime.manifest import Recipe, Strategy
from focus_runtime.selection import check_ratio, kept_count

STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)
MAX_SHIFT = 1000  # already a whole mask, or its inverse, and well within half precision


@dataclass(frozen=True)
class Masking:
    strategy: Strategy
    ratio: float
    invert: bool = False
    logit_shift: float | None = None  # for the tokens that are not kept; None hides them

    def __post_init__(self) -> None:
        check_ratio(self.ratio)
        if self.strategy not in STRATEGIES:
            raise FocusError(
                f"There is no strategy {self.strategy!r}. Choose from {', '.join(STRATEGIES)}."
            )
        shift = self.logit_shift
        is_number = isinstance(shift, Real) and not isinstance(shift, bool)
        if shift is not None and not (is_number and abs(shift) <= MAX_SHIFT):
            raise FocusError(
                f"The logit shift is a number from -{MAX_SHIFT} to {MAX_SHIFT}, not {shift!r}. "
                "Leave it out to hide the tokens altogether."
            )

    @classmethod
    def checked_by(cls, recipe: Recipe) -> "Masking":
        """What verification and the probe run. A call can ask a `none` folder for DPP."""
        return cls("dpp" if recipe.strategy == "none" else recipe.strategy, recipe.ratio)

    @property
    def is_plain(self) -> bool:
        """Whether the focus layers attend to the selected tokens and no others."""
        return not self.invert and self.logit_shift is None

    def count(self, tokens: int) -> int:
        """How many tokens to select."""
        if self.strategy == "value-mean":
            return max(tokens - math.floor(Fraction(str(self.ratio)) * tokens), 1)
        return tokens if self.strategy == "none" else kept_count(self.ratio, tokens)


UNMASKED = Masking("none", 0)


def masking_for(
    recipe: Recipe,
    *,
    strategy: Strategy | None = None,
    ratio: float | None = None,
    invert: bool = False,
    logit_shift: float | None = None,
    own_mask: bool = False,
) -> Masking:
    """A call's options over the recipe's. Those that would have no effect are refused."""
    masking = Masking(
        strategy or recipe.strategy, recipe.ratio if ratio is None else ratio, invert, logit_shift
    )
    if own_mask and (strategy is not None or ratio is not None):
        raise FocusError("Your own keep mask replaces selection, so give no strategy or ratio.")
    if masking.strategy == "none":
        if not own_mask and (ratio or not masking.is_plain):
            raise FocusError("The strategy is none, which hides nothing. Give another as well.")
    elif (masking.strategy == "value-mean") != recipe.averages_values:
        raise FocusError(
            f"This folder was exported for {recipe.strategy}, and value-mean is fixed at export. "
            f"Export again with --strategy {masking.strategy}."
        )
    if recipe.averages_values and logit_shift is not None:
        raise FocusError("value-mean changes values and not logits, so it takes no logit shift.")
    return masking


def checked_keep(keep: object, shape: tuple[int, int], image: str, *, has_cls: bool) -> np.ndarray:
    """A caller's mask as `[tiles, tokens]`, with CLS kept."""
    given = np.asarray(keep)
    if given.dtype != bool or given.shape not in (shape, shape[1:]):
        raise FocusError(
            f"For {image}, keep is bool {list(shape)}, or [{shape[1]}] for every tile alike. "
            f"This one is {given.dtype} {list(given.shape)}."
        )
    mask = np.broadcast_to(given, shape).copy()
    mask[:, 0] |= has_cls
    return mask
