"""Rank heads by how well a logistic regression tells their clean records from their degraded."""

from statistics import NormalDist

import numpy as np

MAX_STEPS = 50
TOLERANCE = 1e-3  # of the objective, which is a sum over records
FALSE_ALARMS = 0.05


def score_head(clean: np.ndarray, degraded: np.ndarray, fold: np.ndarray) -> tuple[float, float]:
    """The mean held-out AUC and loss over two folds. `fold` says which one each pair is in."""
    records = np.stack([clean, degraded])  # [2, pairs, head size]
    aucs, losses = [], []
    for held_out in (fold, ~fold):
        train = records[:, ~held_out]
        centre = train.mean(axis=(0, 1))
        weights = fit_logistic(train - centre)
        scores = (records[:, held_out] - centre) @ weights[:-1] + weights[-1]
        aucs.append(auc(*scores))
        losses.append(np.logaddexp(0, scores * [[-1], [1]]).mean())
    return float(np.mean(aucs)), float(np.mean(losses))


def fit_logistic(records: np.ndarray) -> np.ndarray:
    """Weights, then the intercept, that put `records[0]` above 0 and `records[1]` below.

    Newton's method on the summed log loss plus |weights|^2 / 2, scikit-learn's default objective.
    """
    _, count, size = records.shape
    signed = np.concatenate([records, np.ones((2, count, 1), records.dtype)], axis=2)
    signed[1] *= -1
    signed = signed.reshape(2 * count, size + 1)
    ridge = np.append(np.ones(size), 1e-8)
    weights, margins = np.zeros(size + 1), np.zeros(2 * count)

    def objective(weights: np.ndarray, margins: np.ndarray) -> float:
        return float(np.logaddexp(0, -margins).sum() + ridge @ weights**2 / 2)

    for _ in range(MAX_STEPS):
        wrong = (1 - np.tanh(margins / 2)) / 2
        gradient = ridge * weights - wrong.astype(signed.dtype) @ signed
        scaled = signed * np.sqrt(wrong * (1 - wrong)).astype(signed.dtype)[:, None]
        hessian = (scaled.T @ scaled).astype(np.float64)
        # The extra thousandth of a percent outweighs the product's rounding, whatever the scale.
        hessian[np.diag_indices(size + 1)] = hessian.diagonal() * (1 + 1e-5) + ridge
        step = np.linalg.solve(hessian, -gradient)
        if -gradient @ step < TOLERANCE:
            break
        change, before, share = signed @ step.astype(signed.dtype), objective(weights, margins), 1.0
        while objective(weights + share * step, margins + share * change) > before and share > 1e-6:
            share /= 2
        weights, margins = weights + share * step, margins + share * change
    return weights


def auc(high: np.ndarray, low: np.ndarray) -> float:
    """The chance that a score from `high` beats one from `low`. A tie counts half."""
    low = np.sort(low)
    beaten = np.searchsorted(low, high, "left") + np.searchsorted(low, high, "right")
    return float(beaten.mean() / (2 * len(low)))


def chance_level(images: int, heads: int) -> float:
    """The AUC that the best of `heads` useless heads passes about once in twenty calibrations."""
    # Mann and Whitney's variance, doubled as the two folds' errors go together.
    deviation = (2 * (2 * images + 1) / (12 * images**2)) ** 0.5
    return min(0.5 + deviation * NormalDist().inv_cdf(1 - FALSE_ALARMS / heads), 1.0)
