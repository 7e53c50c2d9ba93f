"""The paired interval, and the verdict drawn from it."""

import numpy as np
import pytest

from focus_calibration.scoring.benchmark import Question
from focus_calibration.scoring.intervals import interval, subsample_sums
from focus_calibration.scoring.pope import Pope
from focus_calibration.scoring.scores import Comparison
from tests.support.benchmarks import write_coco, write_lines


def test_the_interval_holds_the_true_change_95_times_in_100():
    """Of 600 studies of 100 images, in which 15% of answers get better and 5% worse."""
    changes = np.random.default_rng(1).choice([1, 0, -1], (100, 600), p=[0.15, 0.8, 0.05])
    sums, counts = subsample_sums(np.stack([changes, np.ones_like(changes)]))
    low, high = np.transpose([interval(study) for study in (sums / counts).T])
    assert 0.92 <= np.mean((low <= 0.1) & (high >= 0.1)) <= 0.98


def compare(images, improved, each=1):
    questions = [
        Question(f"{n}.{k}", str(n), "?", "no") for n in range(images) for k in range(each)
    ]
    on = {q.id: "no" if int(q.image) < improved else "yes" for q in questions}
    return Comparison.of(Pope(questions), dict.fromkeys(on, "yes"), on)


@pytest.mark.parametrize(("images", "improved"), [(3, 3), (5, 5), (200, 5), (200, 0)])
def test_what_the_sign_test_would_not_claim_is_not_claimed(images, improved):
    assert compare(images, improved).outcome == "no measurable difference"
    assert compare(images, improved, each=20).outcome == "no measurable difference"


def test_six_changes_one_way_are_enough():
    assert compare(6, 6).outcome == compare(200, 6).outcome == "better"
    assert compare(5, 5).changes[0].interval is None and "too few images" in str(compare(5, 5))


@pytest.mark.parametrize(
    ("off", "on", "outcome", "words"),
    [
        ("A dog, a bus", "A dog", "better", "The method helps. CHAIR_S falls from 100.0 to 0.0"),
        ("A dog", "A dog, a bus", "worse", "CHAIR_S rises"),
        ("A dog, a bus", "A photo", "trade", "Recall falls from 100.0 to 0.0"),
        ("A dog", "A puppy", "no measurable difference", "may be chance"),
    ],
)
def test_the_verdict(score, off, on, outcome, words):
    files = write_coco([["dog"]] * 10)
    for name, caption in (("off", off), ("on", on)):
        write_lines(name, [{"image_id": n, "caption": caption} for n in range(10)])
    found = score("chair", *files, "--baseline=off", "--answers=on")
    assert found["outcome"] == outcome and words in found["verdict"]
