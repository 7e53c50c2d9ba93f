"""Decoders in C++ against the authors' code and the Python runtime."""

import numpy as np
import pytest
from msgspec.structs import replace

from focus_runtime import load
from focus_runtime.bundle import write_bundle
from focus_runtime.folder import record, write_manifest
from focus_runtime.manifest import BUNDLE, read_manifest
from tests.support.cpp_host import BAD_ARGUMENT, MISMATCH, ROOT
from tests.support.decoders import masked, random_bundle
from tests.support.pictures import picture


@pytest.mark.parametrize("kind", ["", "shifted_"])
def test_the_golden_tokens(golden, installed, backend, kind, tmp_path):
    folder, bundle, expected = golden
    write_bundle(path := tmp_path / "uvc.bundle", bundle)
    info = installed.load(folder, backend, path if kind else None)
    assert bool(info.calibrated) == bool(kind) == ("uncalibrated" not in info.warnings)
    for steps, block in ((16, 16), (6, 16), (8, 8)):
        tokens = installed.unmask(expected["input_ids"], steps=steps, block=block)
        assert np.array_equal(tokens, expected[f"{kind}tokens_steps{steps}_block{block}"][0])


@pytest.mark.parametrize("name", ["mmada", "lumina"])
def test_an_image_and_a_question_give_pythons_answer(exported, installed, tmp_path, name):
    folder, path = exported(name), tmp_path / "uvc.bundle"
    write_bundle(path, random_bundle(read_manifest(folder)))
    engine, info = load(folder, "onnxruntime", path), installed.load(folder, bundle=path)
    question = engine.prompter.encode(f"{info.before}Is there a dog?{info.after}")
    options = {"length": 6, "steps": 3, "block": 4}
    ours = installed.generate(picture(), question, bgr=True, gap=2, **options)
    assert len(ours) and np.array_equal(
        ours, engine.generate(picture(), "Is there a dog?", **options).ids
    )


@pytest.fixture
def calibrated(copied):
    """A folder with a bundle of its own."""
    manifest = read_manifest(folder := copied("llada"))
    write_bundle(folder / BUNDLE, random_bundle(manifest))
    write_manifest(
        folder, replace(manifest, files=manifest.files | {BUNDLE: record(folder / BUNDLE)})
    )
    return folder


def test_schedules_strength_and_guidance_are_pythons(calibrated, host):
    engine, random = load(calibrated, "onnxruntime"), np.random.default_rng(0)
    assert host.load(calibrated).calibrated
    for n, options in enumerate([{}, {"guidance": 2.0}, {"strength": 0}, {"strength": -3.5}] * 4):
        ids = masked(40, 0, seed=n)
        ids[random.random(40) < n / 15] = engine.manifest.mask_id
        schedule = {
            "steps": int(random.integers(1, 30)) if n % 5 else None,
            "block": int(random.integers(1, 20)),
        }
        assert np.array_equal(
            host.unmask(ids, **schedule, **options), engine.unmask(ids, **schedule, **options)
        )


def test_fast_decoding_is_pythons(calibrated, host, refused):
    engine = load(calibrated, "onnxruntime")
    host.load(calibrated)
    ways = [{"refresh": 3}, {"refresh": 2, "guidance": 1.0}, {"threshold": 0.15}, {}]
    for options, prompt in zip(
        [*ways, {"refresh": 99, "threshold": 0.1}], [23, 9, 30, 23, 0], strict=True
    ):
        ids, options = masked(prompt, 24, closing=[7]), options | {"steps": 14, "block": 12}
        assert np.array_equal(host.unmask(ids, **options), engine.unmask(ids, **options))
    for options in ({"refresh": 0}, {"threshold": 1.5}):
        with refused(BAD_ARGUMENT, next(iter(options))):
            host.unmask(ids, **options)


def test_a_folder_of_format_2(host, refused):
    before = np.load((data := ROOT / "tests/data/format-2") / "result.npz")
    host.load(data / "engine")
    assert np.array_equal(host.unmask(before["ids"], steps=4, guidance=1.0), before["filled"])
    with refused(BAD_ARGUMENT, "Export it again"):
        host.unmask(before["ids"], refresh=2)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_integer_weights(exported, installed, has_openvino, precision):
    folder = exported("llada", precision=precision)
    engine = load(folder, "openvino")
    assert installed.load(folder, "openvino").backend == engine.backend.description
    assert np.array_equal(installed.unmask(masked(9, 6)), engine.unmask(masked(9, 6)))
    assert precision in installed.load(folder, "onnxruntime").backend  # which runs the probe


def test_an_answer_stops_at_its_end(copied, host):
    manifest = read_manifest(folder := copied("mmada", max_pixels=128 * 128))
    host.load(folder)
    options = {"length": 8, "steps": 4, "block": 4}
    whole = host.generate(picture(), [5, 6], **options).tolist()
    end = next(token for token in whole if token != whole[0])
    write_manifest(folder, replace(manifest, end_ids=(*manifest.end_ids, end)))
    host.load(folder)
    assert host.generate(picture(), [5, 6], **options).tolist() == whole[: whole.index(end)]
    assert host.generate(picture(), [5, 6], ignore_end=1, **options).tolist() == whole


def test_samples_repeat_with_a_seed_and_follow_the_logits(exported, installed):
    installed.load(exported("llada"), threads=1)
    sample = lambda **seed: tuple(installed.unmask(masked(5, 12), steps=2, temperature=5, **seed))  # noqa: E731
    assert sample(seed=1) == sample(seed=1)
    assert len({sample(seed=1), sample(seed=2), sample(), sample()}) == 4

    engine, ids, draws = load(exported("llada"), "onnxruntime"), masked(5, 1), 600
    logits = np.delete(engine.logits(ids)[-1].astype(float), engine.manifest.mask_id)
    temperature = logits.std() / 2
    odds = np.exp((logits - logits.max()) / temperature)
    best, share = odds.argmax(), odds.max() / odds.sum()
    tokens = [installed.unmask(ids, temperature=temperature, seed=n)[-1] for n in range(draws)]
    assert (
        abs(tokens.count(best) - draws * share)
        < 4 * np.sqrt(draws * share * (1 - share))
        < draws * share
    )


def test_faults_of_a_call(calibrated, host, refused):
    host.load(calibrated)
    with refused(MISMATCH, "not finite"):
        host.unmask(masked(5, 4), strength=1e300)
    with refused(BAD_ARGUMENT, "finite number"):
        host.unmask(masked(5, 4), strength="nan")
    with refused(BAD_ARGUMENT, "serves only focus_unmask"):
        host.generate(picture(), [1])
    with refused(BAD_ARGUMENT, "no image tokenizer"):
        host.prepare(picture())
    assert len(host.unmask(masked(5, 4))) == 9


def test_a_bundle_that_may_be_noise_draws_a_warning(exported, host, tmp_path):
    bundle = random_bundle(read_manifest(exported("llada")))
    scales = (replace(bundle.uvc.scales[0], chance=0.95),)
    write_bundle(tmp_path / "noise", replace(bundle, uvc=replace(bundle.uvc, scales=scales)))
    assert "may be noise" in host.load(exported("llada"), bundle=tmp_path / "noise").warnings
