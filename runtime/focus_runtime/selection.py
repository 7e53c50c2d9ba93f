"""How many tokens a ratio keeps, and the two forms of a selection: slots and a keep mask.

DPP selection itself is `cuda/dpp.cu` on a GPU, and the folder's `selection.onnx` on a CPU.
"""

from fractions import Fraction
from numbers import Real

import numpy as np

from focus_runtime.errors import FocusError


def check_ratio(ratio: float) -> None:
    if isinstance(ratio, bool) or not isinstance(ratio, Real) or not 0 <= float(ratio) <= 1:
        raise FocusError(f"The ratio is the share of tokens to hide, from 0 to 1, not {ratio!r}.")


def kept_count(ratio: float, tokens: int) -> int:
    """`floor((1 - ratio) * tokens)` for the ratio as written: in binary, 0.9 of 1000 keeps 99."""
    check_ratio(ratio)
    return max(int((1 - Fraction(str(ratio))) * tokens), 1)


def all_slots(tiles: int, tokens: int) -> np.ndarray:
    return np.tile(np.arange(tokens, dtype=np.int32), (tiles, 1))


def slots_from_keep(keep: np.ndarray) -> np.ndarray:
    """A tile that keeps fewer than the others has blank slots."""
    slots = np.sort(np.where(keep, all_slots(*keep.shape), -1))
    return np.ascontiguousarray(slots[:, -max(keep.sum(axis=1).max(), 1) :], np.int32)


def keep_from_slots(slots: np.ndarray, tokens: int) -> np.ndarray:
    keep = np.zeros((len(slots), tokens + 1), bool)  # a blank slot, -1, marks the extra column
    np.put_along_axis(keep, slots, True, axis=1)
    return keep[:, :tokens].copy()
