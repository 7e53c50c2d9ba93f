"""The ranking of heads, against scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from focus_calibration.ranking import auc, fit_logistic
from focus_calibration.uvc import fit_scale


@pytest.mark.parametrize("scale", [0.01, 1, 100])
@pytest.mark.parametrize("apart", [0, 0.3, 5])
def test_the_fit_is_scikit_learns(scale, apart):
    records = np.random.default_rng(0).normal(size=(2, 80, 16)).astype(np.float32)
    records[0] += apart
    records = scale * (records - records.mean(axis=(0, 1)))
    flat, labels = records.reshape(160, 16).astype(float), np.repeat([1, 0], 80)
    theirs = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(flat, labels)

    def objective(weights, intercept):
        margins = (2 * labels - 1) * (flat @ weights + intercept)
        return np.logaddexp(0, -margins).sum() + weights @ weights / 2

    *weights, intercept = fit_logistic(records)
    best = objective(theirs.coef_[0], theirs.intercept_[0])
    assert objective(np.array(weights), intercept) == pytest.approx(best, abs=2e-3)


def test_auc_counts_ties_as_scikit_learn_does():
    high, low = np.random.default_rng(0).integers([[1], [0]], 6, (2, 50))
    assert auc(high, low) == pytest.approx(roc_auc_score([1] * 50 + [0] * 50, [*high, *low]))


def noise(pairs=200):
    return np.random.default_rng(0).normal(size=(2, pairs, 4, 8, 16)).astype(np.float32)


def test_noise_and_constant_records_do_not_separate():
    clean, degraded = noise()
    clean[:, 0, 0] = degraded[:, 0, 0] = 3
    scale = fit_scale("global", clean, degraded, np.arange(200), 32)
    assert not scale.separates and scale.auc[0][0] == 0.5
    assert all(np.isfinite([head.sigma, *head.direction]).all() for head in scale.heads)


def test_an_images_records_stay_in_one_fold():
    """Were they split, a head could pass by remembering each image."""
    clean, degraded = (records.repeat(20, axis=0) for records in noise(8))
    scale = fit_scale("global", clean, degraded, np.arange(8).repeat(20), 1)
    assert abs(np.mean(scale.auc) - 0.5) < 0.1
    assert np.mean(fit_scale("global", clean, degraded, np.tile([0, 1], 80), 1).auc) > 0.99


def test_of_perfect_heads_the_clearest_comes_first():
    clean, degraded = noise()
    for head, apart in ((1, 4), (2, 12), (3, 7)):
        clean[:, 2, head] += apart
    scale = fit_scale("global", clean, degraded, np.arange(200), 3)
    assert scale.auc[2][1:4] == (1, 1, 1) and [head.head for head in scale.heads] == [2, 3, 1]
