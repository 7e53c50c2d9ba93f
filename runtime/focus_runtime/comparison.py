"""How close a result is to the source model's, and how close each precision has to be.

Near-ties in selection fall either way under rounding, so results are compared in two steps: the
overlap of the selections, then the embeddings under one mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Distance:
    """The worst tile's. Both figures are NaN for a result that is not finite."""

    relative_error: float
    cosine: float

    @staticmethod
    def worst(distances: "Sequence[Distance]") -> "Distance":
        errors, cosines = [d.relative_error for d in distances], [d.cosine for d in distances]
        return Distance(float(np.max(errors)), float(np.min(cosines)))

    def __str__(self) -> str:
        return f"relative error {self.relative_error:.1e}, cosine {self.cosine:.6f}"


@dataclass(frozen=True)
class Bounds:
    agreement: float
    relative_error: float
    cosine: float

    def admit(self, distance: Distance) -> bool:
        return distance.relative_error <= self.relative_error and distance.cosine >= self.cosine


FULL = Bounds(agreement=0.995, relative_error=1e-4, cosine=0.999)
# Cosine 0.999 is an error of 0.045. The bound on the error adds only that the scale is right.
HALF = Bounds(agreement=0.97, relative_error=0.05, cosine=0.999)
INT8 = Bounds(agreement=0.9, relative_error=0.15, cosine=0.99)


def bounds(precision: str) -> Bounds:
    """An encoder's."""
    return {"fp32": FULL, "int8": INT8}.get(precision, HALF)


def distance(actual: np.ndarray, expected: np.ndarray) -> Distance:
    """Both are `[tiles, ...]`."""
    tiles = []
    for ours, theirs in zip(actual, expected, strict=True):
        a, b = ours.astype(np.float64).ravel(), theirs.astype(np.float64).ravel()
        with np.errstate(all="ignore"):
            error = np.linalg.norm(a - b) / np.linalg.norm(b)
            tiles.append(Distance(float(error), a @ b / (np.linalg.norm(a) * np.linalg.norm(b))))
    return Distance.worst(tiles)


def agreement(keep: np.ndarray, expected: np.ndarray) -> float:
    """The share of the kept tokens that two masks have in common."""
    return float((keep & expected).sum() / max(keep.sum(), expected.sum()))
