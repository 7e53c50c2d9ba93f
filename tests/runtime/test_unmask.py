"""The sampler, against the published procedure in eager PyTorch."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from focus_runtime import FocusError, MismatchError, load
from focus_runtime.backends.decoder import decoder_inputs
from focus_runtime.backends.sessions import cpu_session, in_place_options
from focus_runtime.decoding.schedule import plan_blocks
from focus_runtime.manifest import read_manifest
from tests.support.decoders import TEXT_ONLY, masked, random_bundle
from tests.support.published import Published

MASK, EOS = TEXT_ONLY["mask_token_id"], TEXT_ONLY["eos_token_id"]


@pytest.fixture
def engine(exported):
    engine = load(exported("llada"), "onnxruntime")
    engine.use_bundle(random_bundle(engine.manifest))
    return engine


@pytest.fixture(scope="module")
def published(decoder_models):
    return Published(decoder_models["llada"]["model"])


SCHEDULES = [
    (16, 6, 16, [[3, 3, 3, 3, 2, 2]]),
    (12, 6, 4, [[2, 2]] * 3),
    (13, 7, 5, [[2, 2, 1], [3, 2], [2, 1]]),  # neither divides
    (9, 6, 8, [[2, 2, 2, 1, 1], [1]]),  # a short block passes its spare steps on
    (9, 2, 3, [[3]] * 3),  # fewer steps than blocks
    (3, 64, 128, [[1, 1, 1]]),
    (1, 1, 1, [[1]]),
]


@pytest.mark.parametrize(("masks", "steps", "block", "schedule"), SCHEDULES)
@pytest.mark.parametrize("guidance", [0, 1.5])
def test_equals_the_published_procedure(engine, published, masks, steps, block, schedule, guidance):
    ids = masked(23, masks, seed=masks, closing=[7])
    assert [b.counts for b in plan_blocks(np.flatnonzero(ids == MASK), steps, block)] == schedule
    ours = engine.unmask([ids], steps=steps, block=block, guidance=guidance)
    assert np.array_equal(
        ours, [published.unmask(ids, schedule, block, engine.uvc.shift(), guidance)]
    )


def test_the_default_is_64_steps_or_two_tokens_a_step():
    for masks, steps in ((2, 2), (128, 64), (513, 257)):
        assert sum(len(b.counts) for b in plan_blocks(np.arange(masks), None, 128)) == steps


def test_masks_may_lie_anywhere(engine, published):
    ids = masked(40, 0)
    ids[[0, 2, 3, 31, 39]] = MASK
    schedule = [[2, 1], [], [], [1], [1]]
    expected = published.unmask(ids, schedule, 8, engine.uvc.shift())
    assert np.array_equal(engine.unmask(ids, steps=4, block=8), expected)
    assert np.array_equal(engine.unmask(expected), expected)


def test_strength_and_bundle_change_without_loading_again(engine, published):
    ids = masked(20, 4)
    answer, results = torch.tensor(ids == MASK), []
    for bundle, strength in ((0, None), (0, 3), (1, None), (0, 0)):
        engine.use_bundle(random_bundle(engine.manifest, bundle))
        expected = published.logits(torch.tensor(ids)[None], answer, engine.uvc.shift(strength))
        results.append(engine.logits([ids], strength=strength))
        assert np.abs(results[-1] - expected.numpy()).max() < 1e-4
    assert all(np.abs(result - results[0]).max() > 0.1 for result in results[1:])
    engine.use_bundle(None)
    assert np.array_equal(engine.logits([ids]), results[-1])
    with pytest.raises(FocusError, match="there is no bundle"):
        engine.unmask(ids, strength=2)


def test_padding_on_either_side_comes_back_unchanged(engine):
    short, long = masked(5, 6), masked(9, 6, seed=1)
    ids = np.array([[*[MASK] * 4, *short], [*short, *[-100] * 4], long])
    present = np.array([[0] * 4 + [1] * 11, [1] * 11 + [0] * 4, [1] * 15])
    filled = engine.unmask(torch.tensor(ids), attention_mask=present, steps=3)
    alone = engine.unmask([short, long], steps=3)
    assert filled.tolist() == [[*[MASK] * 4, *alone[0]], [*alone[0], *[-100] * 4], [*alone[1]]]


def test_a_seed_repeats_a_temperatures_draws(engine):
    def draw(seed):
        return engine.unmask(masked(9, 12), steps=4, temperature=1, seed=seed).tolist()

    assert draw(1) == draw(1) != draw(2) and draw(None) != draw(None)
    assert MASK not in draw(3)


def test_stopping_skips_the_blocks_after_the_end(engine, monkeypatch):
    ids = masked(9, 12)
    whole = engine.unmask(ids, steps=6, block=4)
    engine.backend.manifest = replace(engine.manifest, end_ids=(EOS, int(whole[14])))
    assert whole[14] not in whole[9:13]
    assert np.array_equal(engine.unmask(ids, steps=6, block=4), whole)
    stopped = engine.unmask(ids, steps=6, block=4, stop=True)
    assert stopped.tolist() == [*whole[:17], *[EOS] * 4]


def test_logits_are_computed_only_for_rows_that_can_be_committed(engine, monkeypatch):
    rows, run = [], engine.backend._run

    def recording(graph, shapes):
        run(graph, shapes)
        rows.append(engine.backend.read("logits").shape[1])

    monkeypatch.setattr(engine.backend, "_run", recording)
    engine.unmask(masked(30, 10), steps=4, block=6)
    assert rows[::2] == [6, 3, 4, 2]


def test_on_a_cpu_a_weight_is_widened_only_as_it_is_used(exported, tmp_path):
    options = in_place_options()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = cpu_session(exported("llada") / "decoder.onnx", options)
    ids, shapes = masked(9, 2), read_manifest(exported("llada")).shapes
    session.run(
        None, decoder_inputs(shapes, [ids], [ids == MASK], [[9, 10]], np.zeros((3, 2, 16), "f4"))
    )
    held = [0]
    with open(session.end_profiling()) as file:
        for node in (event["args"] for event in json.load(file) if event["cat"] == "Node"):
            if node["op_name"] == "Cast" and int(node["parameter_size"]):
                held.append(held[-1] + 1)
            elif node["op_name"] == "FusedMatMul" and held[-1]:
                held.append(held[-1] - 1)
    assert len(held) > 3 * 7 and max(held) <= 2


def test_threads_get_the_serial_results(engine):
    batch = [masked(5 + n, 6, n) for n in range(16)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda ids: engine.unmask(ids, block=3).tolist(), batch))
    assert together == [ids.tolist() for ids in engine.unmask(batch, block=3)]


def test_a_result_that_is_not_finite_is_an_error(engine):
    engine.use_bundle(random_bundle(engine.manifest, strength=3e38))
    with pytest.raises(MismatchError, match="not finite"), np.errstate(over="ignore"):
        engine.unmask(masked(9, 4))


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([[1, 700]], {}, "from 0 to 699"),
        ([[-1, MASK]], {}, "from 0 to 699"),
        ([[1.5, MASK]], {}, "whole numbers"),
        ([], {}, "Give token ids"),
        ([[[1]]], {}, "Give token ids"),
        ("text", {}, "Give token ids"),
        ([[]], {}, "has 0 tokens"),
        ([[1] * 4097], {}, "takes 1 to 4096"),
        ([[MASK] * 1025], {"block": 2000}, "up to 1024 masks"),
        ([[1, MASK]], {"attention_mask": [[1]]}, "attention_mask"),
        ([[1, MASK]], {"steps": 0}, "`steps`"),
        ([[1, MASK]], {"block": 1.5}, "`block`"),
        ([[1, MASK]], {"seed": -1}, "`seed`"),
        ([[1, MASK]], {"temperature": -1}, "temperature"),
        ([[1, MASK]], {"guidance": float("nan")}, "guidance"),
        ([[1, MASK]], {"strength": float("inf")}, "strength"),
    ],
)
def test_bad_input_is_refused(engine, ids, options, message):
    with pytest.raises(FocusError, match=message):
        engine.unmask(ids, **options)


def test_with_no_tokenizer_it_serves_only_unmask(engine):
    with pytest.raises(FocusError, match="serves only `unmask`"):
        engine.generate(None, "Hello")
