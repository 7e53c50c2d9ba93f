"""From clean and degraded records to the heads that UVC shifts, and their directions."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from focus_calibration.ranking import chance_level, score_head
from focus_runtime import FocusError
from focus_runtime.bundle import Head, Scale, ScaleName


class Paired(NamedTuple):
    """Records, row by row of one image and object."""

    clean: np.ndarray
    degraded: Mapping[ScaleName, np.ndarray]
    images: np.ndarray  # each row's number


def fit_scales(paired: Paired, heads: tuple[int, int, int], count: int) -> tuple[Scale, ...]:
    """`heads` is the decoder's layers, heads and head size."""
    clean = paired.clean.reshape(-1, *heads)
    return tuple(
        fit_scale(name, clean, records.reshape(clean.shape), paired.images, count)
        for name, records in paired.degraded.items()
    )


def fit_scale(
    name: ScaleName, clean: np.ndarray, degraded: np.ndarray, images: np.ndarray, count: int
) -> Scale:
    """Records are `[pairs, layers, heads, head size]`, and `images` numbers each pair's image."""
    pairs, layers, heads, _ = clean.shape
    distinct = np.unique(images)
    if len(distinct) < 2:
        raise FocusError(
            f"The {name} scale has records of {len(distinct)} image(s). Ranking needs 2, and a "
            "sound bundle some hundreds."
        )
    fold = images < distinct[len(distinct) // 2]  # an image's records stay together
    places = list(np.ndindex(layers, heads))
    scores = {
        (layer, head): score_head(clean[:, layer, head], degraded[:, layer, head], fold)
        for layer, head in tqdm(
            places, f"Ranking heads, {name} scale", unit="head", delay=1, mininterval=1
        )
    }
    # Many heads can reach an AUC of 1. The loss then says which do so with room to spare.
    best = sorted(places, key=lambda place: (-scores[place][0], scores[place][1]))[:count]
    return Scale(
        name,
        pairs,
        tuple(_head(layer, head, clean, degraded) for layer, head in best),
        tuple(tuple(round(scores[n, h][0], 6) for h in range(heads)) for n in range(layers)),
        round(chance_level(len(distinct), len(places)), 6),
    )


def _head(layer: int, head: int, clean: np.ndarray, degraded: np.ndarray) -> Head:
    records = np.stack([clean[:, layer, head], degraded[:, layer, head]]).astype(np.float64)
    difference = records[0].mean(axis=0) - records[1].mean(axis=0)
    direction = difference / (np.linalg.norm(difference) or 1)
    return Head(layer, head, float(np.std(records @ direction)), tuple(direction.round(9).tolist()))
