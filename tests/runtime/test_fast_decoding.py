"""The prompt's cache and the confidence threshold, against plain statements of both."""

import numpy as np
import pytest
import torch

from focus_runtime import FocusError, load
from focus_runtime.cli import main
from tests.support.decoders import TEXT_ONLY, masked, random_bundle
from tests.support.published import Published

MASK = TEXT_ONLY["mask_token_id"]


@pytest.fixture
def engine(exported, backend):
    engine = load(exported("llada"), backend)
    engine.use_bundle(random_bundle(engine.manifest))
    return engine


class Cached(Published):
    """Between refreshes, the prompt's keys and values are overwritten with those that were kept."""

    def unmask_cached(self, ids, schedule, block, refresh, **options):
        ids, kept = torch.tensor(ids).long(), {}
        answer = ids == self.mask_id
        first = int(answer.nonzero()[0])

        def reuse(module, _, result):
            result[:, :first] = kept.setdefault(module, result[:, :first].clone())

        for layer in self.model.model.layers:
            layer.self_attn.k_proj.register_forward_hook(reuse)
            layer.self_attn.v_proj.register_forward_hook(reuse)
        for number, counts in enumerate(schedule, 1):
            for step, count in enumerate(counts):
                if step % refresh == 0:
                    kept.clear()
                self.step(ids, answer, first + number * block, count, **options)
        return ids.numpy()


@pytest.mark.parametrize(
    ("prompt", "refresh", "guidance"), [(23, 3, 0), (23, 99, 1.5), (1, 2, 0), (0, 4, 0)]
)
def test_a_cache_equals_its_plain_statement(engine, decoder_models, prompt, refresh, guidance):
    ids, options = masked(prompt, 24, closing=[7]), {"steps": 12, "block": 12, "guidance": guidance}
    expected = Cached(decoder_models["llada"]["model"]).unmask_cached(
        ids, [[2] * 6] * 2, 12, refresh, shift=engine.uvc.shift(), guidance=guidance
    )
    assert np.array_equal(ours := engine.unmask(ids, refresh=refresh, **options), expected)
    if prompt > 1 and not guidance:
        assert not np.array_equal(ours, engine.unmask(ids, **options))
        assert not np.array_equal(ours, engine.unmask(ids, refresh=refresh, strength=0, **options))


def test_refreshing_at_every_step_is_exact_even_after_a_cached_call(engine, decoder_models):
    ids, published = masked(23, 12), Published(decoder_models["llada"]["model"])
    engine.unmask(masked(30, 12, seed=1), steps=6, refresh=4)
    expected = published.unmask(ids, [[2] * 6], 12, engine.uvc.shift())
    assert np.array_equal(engine.unmask(ids, steps=6, refresh=1, threshold=1), expected)


def test_a_threshold_commits_every_surer_token_and_ends_early(engine, decoder_models):
    published, threshold = Published(decoder_models["llada"]["model"]), 0.15
    ids = torch.tensor(given := masked(23, 24))
    answer, shift, counts = ids == MASK, engine.uvc.shift(), []
    while (left := ids == MASK).any():
        likely = published.logits(ids[None], answer, shift)[0].softmax(-1)
        likely[:, MASK] = 0
        counts.append(max(int((likely.amax(-1)[left] > threshold).sum()), 1))
        published.step(ids, answer, len(ids), counts[-1], shift)
    assert 2 < len(counts) < 20
    ran = []
    engine.backend.watcher = ran.append
    assert np.array_equal(engine.unmask(given, steps=24, threshold=threshold), ids)
    assert ran.count("decoder") == len(counts)


def test_a_padded_batch_on_a_gpu_equals_each_sequence_alone(exported, on_gpu):
    cpu, gpu = load(exported("llada"), "onnxruntime"), on_gpu("llada")
    batch = [masked(3, 14), masked(40, 9, 1, closing=[5]), masked(0, 7, closing=[5])]
    for options in ({"refresh": 3, "guidance": 1.0}, {"refresh": 2, "threshold": 0.15}, {}):
        for ids, filled in zip(batch, gpu.unmask(batch, steps=9, block=10, **options), strict=True):
            assert np.array_equal(filled, cpu.unmask(ids, steps=9, block=10, **options))


@pytest.mark.parametrize(
    "options",
    [{"refresh": 0}, {"refresh": 1.5}, {"threshold": 0}, {"threshold": 90}, {"threshold": np.nan}],
)
def test_bad_options_are_refused(exported, options):
    with pytest.raises(FocusError, match=next(iter(options))):
        load(exported("llada"), "onnxruntime").unmask(masked(3, 2), **options)


def test_the_command_takes_both(exported, command):
    folder = exported("mmada", max_pixels=128 * 128)
    options = {"length": 8, "steps": 8, "refresh": 4, "threshold": 0.01}
    given = [f"--{name}={value}" for name, value in options.items()]
    status, out, _ = command(main, "generate", folder, "a.png", "--prompt=Why?", *given)
    engine = load(folder)
    assert (status, out.strip()) == (0, engine.generate("a.png", "Why?", **options).text)
    assert out.strip() != engine.generate("a.png", "Why?", length=8, steps=8).text
