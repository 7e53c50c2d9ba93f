"""The rule that finds the focus phase, on curves whose phase is known."""

import numpy as np
import pytest

from focus_calibration.phases import Phases, concentration, find_phases

SMOLVLM = [8.1, 4.4, 4.8, 3.7, 2.8, 2.3, 5.5, 8.0, 12.9, 15.6, 15.2, 10.6]
PEAK = [1] * 11 + [3, 6, 9, 10, 8, 6, 4] + [2] * 6  # the shape that the paper gives for LLaVA


def phases(curve, seed=0, **changes):
    noisy = np.array(curve, float) * np.random.default_rng(seed).normal(1, 0.04, len(curve))
    for layer, value in changes.items():
        noisy[int(layer.removeprefix("at"))] = value
    return find_phases(noisy)


def test_concentration():
    attention = np.array([[[0.25] * 4, [0.5, 0.5, 0, 0]]])
    assert concentration(attention) == pytest.approx([0.375 / (1.5 * np.log(2))])


def test_smolvlm_has_its_phase_on_the_rise():
    assert find_phases(np.array(SMOLVLM)) == Phases((0, 5), (6, 10), (11, 11), (4, 5))


@pytest.mark.parametrize(
    "changes", [{}, {"at0": 30}, {"at23": 60}, {"at22": 50, "at23": 60}, {"at7": 12}, {"at3": 9}]
)
def test_a_high_first_layer_and_spikes_leave_the_papers_phase(changes):
    for seed in range(20):
        assert phases(PEAK, seed, **changes) == Phases((0, 10), (11, 17), (18, 23), (6, 10))


def test_after_a_slow_onset_the_phase_holds_the_peak():
    vit = [3.8, 5.0, 5.4, 8.0, 7.8, 11.2, 16.6, 26.1, 28.7, 21.8, 17.7, 18.1]
    assert find_phases(np.array(vit)).focus == (5, 9)


def test_a_plateau_lasts_longer_and_may_reach_the_end():
    assert phases([1] * 9 + [6] * 15).focus == (9, 18)
    assert phases([1] * 16 + [6] * 8).rediffusion is None


@pytest.mark.parametrize(
    "curve",
    [
        [1] * 24,
        list(range(24, 0, -1)),
        list(np.linspace(10, 30, 24)),
        [9] + [1] * 23,
        [1] * 21 + [9, 9, 9],
        [1, 1, 1, 1, 1, 1, 1, 5] * 4,  # as global layers among windowed ones
        [1] * 12 + [1.25] * 12,
        [1, 9, 9],
    ],
)
def test_no_clear_phase(curve):
    assert all(phases(curve, seed) is None for seed in range(20))
