"""Find the focus phase in an encoder's concentration curve. docs/analyze.md states the rule."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from focus_calibration.recipes import Layers

LAMBDA = 2  # deviations of the early rises
LEAST_RISE = 0.1  # of the phase's height
LEAST_CONTRAST = 1.5  # of the phase's level to that before it
SHARP, PLATEAU, SOURCE = 0.3, 0.4, 0.2  # shares of the depth


@dataclass(frozen=True)
class Phases:
    diffusion: Layers
    focus: Layers
    rediffusion: Layers | None  # None if the focus phase reaches the last layer
    source_layers: Layers  # the end of the diffusion phase


def concentration(attention: np.ndarray) -> np.ndarray:
    """`[layers, heads, patches]` -> by layer, the heads' mean maximum over their mean entropy."""
    shares = attention.astype(np.float64)
    entropy = -(shares * np.log(np.where(shares > 0, shares, 1))).sum(axis=2)
    return np.asarray(shares.max(axis=2).mean(axis=1) / np.maximum(entropy.mean(axis=1), 1e-12))


def find_phases(curve: np.ndarray) -> Phases | None:
    spans = list(_spans(curve))
    if not spans:
        return None
    # A slow onset would use up the phase before the curve has peaked.
    peaked = (x for x in spans if curve[x.start : x.stop + 1].argmax() < len(x))
    span, last = next(peaked, spans[0]), len(curve) - 1
    source = (span.start - max(round(SOURCE * len(curve)), 1), span.start - 1)
    after = (span.stop, last) if span.stop <= last else None
    return Phases((0, span.start - 1), (span.start, span.stop - 1), after, source)


def _spans(curve: np.ndarray) -> Iterator[range]:
    """The phase that each clear rise would start."""
    depth = len(curve)
    shortest, longest = (max(round(share * depth), 1) for share in (SHARP, PLATEAU))
    early = max(-(-depth // 4), 3)  # layers, which give the baseline
    if early + shortest > depth:
        return
    level = _without_spikes(curve)
    rises = np.diff(level, prepend=level[0])
    baseline = rises[2:early]  # layer 0 is often high, and its fall is no variation
    for start in range(early, depth - shortest + 1):
        window, before = level[start : start + shortest], level[start - 1]
        height = window.max() - before
        bar = max(baseline.mean(), 0) + max(LAMBDA * baseline.std(), LEAST_RISE * height)
        floor = max(before, np.median(level[:start]))
        if rises[start] > bar and np.median(window) >= LEAST_CONTRAST * floor:
            end = start + shortest
            while end < min(start + longest, depth) and level[end] >= before + height / 2:
                end += 1
            yield range(start, end)


def _without_spikes(curve: np.ndarray) -> np.ndarray:
    """No layer stands above both of its neighbours. Rises that last are left where they are."""
    padded = np.pad(curve, 1, mode="reflect")
    return np.asarray(np.minimum(curve, np.maximum(padded[:-2], padded[2:])))
