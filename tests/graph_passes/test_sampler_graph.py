"""The commit rule on logits that are made by hand."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from focus_passes import sampler_graph

VOCABULARY, GROUP, MASK = 11, 4, 5  # the last group is short


@pytest.fixture(scope="module")
def step():
    proto = ir.to_proto(sampler_graph(VOCABULARY, MASK, GROUP))
    onnx.checker.check_model(proto, full_check=True)
    session = onnxruntime.InferenceSession(proto.SerializeToString())

    def run(logits, counts, rows=None, temperature=0, seed=0):
        batch, length, _ = np.shape(logits)
        rows = [range(length)] * batch if rows is None else rows
        feeds = {
            "logits": np.float32(logits),
            "ids": np.full((batch, length), MASK, np.int32),
            "rows": np.int32(rows).T.copy(),
            "counts": np.int32(counts),
            "temperature": np.float32([temperature]),
            "noise": np.float32(np.random.default_rng(seed).gumbel(size=(length, 3 + GROUP))),
            "total": np.zeros(batch, np.float32),
            "threshold": np.float32([np.inf]),
        }
        ids, rows, total = session.run(None, feeds)
        return ids.tolist(), rows.T.tolist(), total

    return run


def peaked(*peaks):
    logits = np.zeros((len(peaks), VOCABULARY))
    for row, (token, height) in zip(logits, peaks, strict=True):
        row[token] = height
    return logits


def test_each_sequence_commits_its_surest_rows(step):
    logits = peaked((1, 2), (10, 9), (4, 3), (0, 8))
    ids, rows, _ = step([logits] * 3, [2, 1, 0], [[0, 1, 2, 3], [3, -1, 0, -1], [0, 1, -1, -1]])
    assert ids == [[MASK, 10, MASK, 0], [4, MASK, MASK, MASK], [MASK] * 4]
    assert rows == [[0, 2, -1, -1], [3, -1, -1, -1], [0, 1, -1, -1]]


def test_probabilities_that_round_to_one_are_still_ranked(step):
    assert step([peaked((1, 25), (2, 26), (3, 24))], [1])[0] == [[MASK, 2, MASK]]


def test_ties_go_to_the_first_position_and_token(step):
    assert step(np.full((1, 3, VOCABULARY), -7), [2])[0] == [[0, 0, MASK]]


def test_the_mask_is_never_proposed_but_takes_its_share(step):
    logits = peaked((1, 3), (2, 2))
    logits[0, MASK] = 30
    assert step([logits], [1])[0] == [[MASK, 2]]
    assert step([logits], [2])[0] == [[1, 2]]


@pytest.mark.parametrize("temperature", [0.5, 2])
def test_a_temperature_draws_from_the_tempered_softmax(step, temperature):
    logits = np.random.default_rng(1).normal(size=VOCABULARY)
    rows = np.tile(logits, (1, 1000, 1))
    drawn = np.ravel([step(rows, [1000], None, temperature, seed)[0] for seed in range(20)])
    weights = np.exp(logits / temperature) * (np.arange(VOCABULARY) != MASK)
    expected = len(drawn) * weights / weights.sum()
    assert (np.abs(np.bincount(drawn, minlength=VOCABULARY) - expected) <= 4 * expected**0.5).all()


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_total_shows_a_logit_that_is_not_finite(step, fault):
    total = step([peaked((1, 2)), peaked((9, fault))], [1, 1])[2]
    assert np.isfinite(total).tolist() == [True, False]
