"""A confidence interval for the difference between two runs on the same images.

Hartigan's subsamples (1969): the statistic on random halves of the images. It inverts the paired
permutation test, so unlike the bootstrap it claims nothing from a handful of changed answers.
"""

import numpy as np

CONFIDENCE = 0.95
DRAWS = 9999
CHUNK = 1000  # bounds the memory for many images


def subsample_sums(rows: np.ndarray) -> np.ndarray:
    """`[arms, images, columns]` to `[arms, draws, columns]`. An empty half is not a number."""
    random, parts = np.random.default_rng(0), []
    for start in range(0, DRAWS, CHUNK):
        taken = random.integers(0, 2, (min(CHUNK, DRAWS - start), rows.shape[1]), np.uint8)
        parts.append(np.where(taken.any(axis=1, keepdims=True), taken.astype(float) @ rows, np.nan))
    return np.concatenate(parts, axis=1)


def interval(differences: np.ndarray) -> tuple[float, float] | None:
    """None if too many halves have no value, as with five images or fewer."""
    tail = round((1 - CONFIDENCE) / 2 * (len(differences) + 1))
    known = np.sort(differences[~np.isnan(differences)])
    rank = tail - (len(differences) - len(known))  # the others might lie at either end
    return (float(known[rank - 1]), float(known[-rank])) if rank > 0 else None
