"""Rank 1,024 heads on 1,500 pairs: ours, and scikit-learn's solvers on a sample of the heads."""

import time
import warnings

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from benchmarks.common import row
from focus_calibration.uvc import fit_scale

PAIRS, LAYERS, HEADS, SIZE = 1500, 32, 32, 128


def records() -> tuple[np.ndarray, np.ndarray]:
    """Correlated features. Scales span two decades, and heads run from useless to separable."""
    random = np.random.default_rng(0)
    clean, degraded = np.empty((2, PAIRS, LAYERS, HEADS, SIZE), np.float32)
    for layer, head in np.ndindex(LAYERS, HEADS):
        mixing = random.normal(size=(SIZE, SIZE)) / np.arange(1, SIZE + 1)[:, None] ** 0.5
        mixing *= 0.02 * 100 ** (layer / LAYERS)
        image, *noise = random.normal(size=(3, PAIRS, SIZE))
        apart = random.normal(size=SIZE) * (head / HEADS) ** 2
        clean[:, layer, head] = (image + noise[0] + 2) @ mixing
        degraded[:, layer, head] = (image + noise[1] + 2 + apart) @ mixing
    return clean, degraded


def peer(clean: np.ndarray, degraded: np.ndarray, solver: str) -> float:
    halves = [
        np.concatenate([clean[part], degraded[part]]) for part in np.split(np.arange(PAIRS), 2)
    ]
    labels = np.repeat([1, 0], PAIRS // 2)
    fits = [LogisticRegression(solver=solver, max_iter=1000).fit(half, labels) for half in halves]
    pairs = zip(fits, reversed(halves), strict=True)
    return float(np.mean([roc_auc_score(labels, fit.decision_function(x)) for fit, x in pairs]))


def main() -> None:
    warnings.simplefilter("ignore")  # the solvers' notes on convergence
    clean, degraded = records()
    row("contender", "seconds for all heads", "largest difference from our AUC")
    start = time.perf_counter()
    ours = fit_scale("global", clean, degraded, np.arange(PAIRS), 32).auc
    row("ours", f"{time.perf_counter() - start:.1f}", "")
    sample = [(layer, 7 * layer % HEADS) for layer in range(LAYERS)]
    for solver in ("newton-cholesky", "lbfgs", "saga"):
        start = time.perf_counter()
        theirs = [peer(clean[:, n, h], degraded[:, n, h], solver) for n, h in sample]
        elapsed = (time.perf_counter() - start) * LAYERS * HEADS / len(sample)
        apart = max(abs(auc - ours[n][h]) for auc, (n, h) in zip(theirs, sample, strict=True))
        row(f"scikit-learn, {solver}", f"{elapsed:.1f}", f"{apart:.1e}")


if __name__ == "__main__":
    main()
