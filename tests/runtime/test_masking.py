"""The strategies, the inverse mask, finite logit shifts and a caller's own mask."""

import numpy as np
import pytest
from msgspec.structs import replace

from focus_runtime import FocusError, load
from focus_runtime.bundle import read_bundle
from focus_runtime.cli import main
from tests.support.pictures import picture, relative_error
from tests.support.source_model import apart, assert_equals_the_source, source_results

IMAGE = picture(200, 70)


@pytest.fixture(params=["llava", "smolvlm", "qwen2.5-vl"])
def name(request):
    return request.param


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "topk"},
        {"invert": True},
        {"logit_shift": -1.5},
        {"logit_shift": 3, "strategy": "topk", "invert": True},
    ],
)
def test_options_of_a_call_equal_the_source(exported, name, backend, options):
    engine = load(exported(name), backend)
    ours, _ = assert_equals_the_source(engine, exported(name), IMAGE, **options)
    assert relative_error(ours.embeddings, engine.encode(IMAGE).embeddings) > 0.005


def test_topk_and_its_inverse_part_the_tokens_by_importance(exported):
    engine = load(folder := exported("smolvlm"), "cpu")
    top, rest = (engine.encode(IMAGE, strategy="topk", invert=x).keep for x in (False, True))
    assert np.array_equal(top, ~rest) and set(top.sum(axis=1)) == {41}
    for importance, kept in zip(source_results(folder, IMAGE).importance, top, strict=True):
        assert importance[kept].min() > importance[~kept].max()


def test_none_and_no_shift_are_unmodified_and_a_large_shift_is_the_mask(exported, name):
    engine, source = load(exported(name), "cpu"), source_results(exported(name), IMAGE)
    none = engine.encode(IMAGE, strategy="none")
    assert none.keep.all()
    for ours, expected in [
        (none, source.stock),
        (engine.encode(IMAGE, logit_shift=0), source.stock),
        (engine.encode(IMAGE, logit_shift=-1000), source.embeddings),
    ]:
        assert apart(ours, expected).relative_error <= 1e-4


@pytest.mark.parametrize("name", ["llava", "qwen2.5-vl"])
def test_value_mean(exported, name, backend):
    engine = load(folder := exported(name, "tensorrt", strategy="value-mean"), backend)
    for ratio in (None, 0.97):
        ours, source = assert_equals_the_source(engine, folder, IMAGE, ratio=ratio)
        (keep,), first = ours.keep, engine.manifest.shapes.has_cls
        replaced = int((ratio or 0.25) * len(keep))
        least = first + np.argsort(source.importance[0, first:])[:replaced]
        assert np.flatnonzero(~keep).tolist() == sorted(least)


def test_a_callers_own_masks(exported, name, backend):
    """Tiles keep different numbers, CLS is left out, and Qwen's last window is empty."""
    engine = load(folder := exported(name), backend)
    shape = engine.encode(IMAGE).keep.shape
    keep = np.random.default_rng(0).random(shape) < 0.4
    keep[:, 0] = False
    if name == "qwen2.5-vl":
        keep.reshape(-1, 14)[:, 8:] = False
    given, source = keep.copy(), source_results(folder, IMAGE, keep)
    ours = engine.encode(IMAGE, keep=keep)
    assert np.array_equal(ours.keep, source.keep) and np.array_equal(keep, given)
    assert (ours.keep != keep).sum() == (name != "smolvlm")
    assert apart(ours, source.embeddings).relative_error <= 1e-4
    alike, again = engine.encode([IMAGE, IMAGE], keep=[keep[0], keep])
    assert (alike.keep == ours.keep[0]).all() and np.array_equal(again.embeddings, ours.embeddings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "random"}, "Choose from dpp, topk"),
        ({"strategy": "value-mean"}, "Export again with --strategy value-mean"),
        ({"strategy": "none", "ratio": 0.5}, "hides nothing"),
        ({"logit_shift": float("-inf")}, "from -1000 to 1000"),
        ({"logit_shift": float("nan")}, "from -1000 to 1000"),
        ({"ratio": 0, "invert": True}, "no token to attend to"),
        ({"keep": np.zeros(64, bool)}, "no token to attend to"),
        ({"keep": np.ones(64, int)}, r"bool \[9, 64\].*int64 \[64\]"),
        ({"keep": np.ones((2, 64), bool)}, r"bool \[9, 64\].*bool \[2, 64\]"),
        ({"keep": np.ones(64, bool), "ratio": 0.5}, "replaces selection"),
    ],
)
def test_what_cannot_be_done_is_refused(exported, options, message):
    with pytest.raises(FocusError, match=message):
        load(exported("smolvlm"), "cpu").encode(IMAGE, **options)


def test_value_mean_is_fixed_at_export(exported):
    folder = exported("llava", "tensorrt", strategy="value-mean")
    for options, message in [({"strategy": "dpp"}, "fixed at"), ({"logit_shift": 1}, "no logit")]:
        with pytest.raises(FocusError, match=message):
            load(folder, "cpu").encode(IMAGE, **options)
    with pytest.raises(FocusError, match="fixed at export"):
        load(exported("llava"), "cpu", folder / "default.bundle")


def test_a_bundle_or_an_export_sets_the_default_strategy(exported):
    bundle = read_bundle(exported("llava") / "default.bundle")
    bundle = replace(bundle, recipe=replace(bundle.recipe, strategy="topk"))
    plain, none = load(exported("llava"), "cpu"), load(exported("llava", strategy="none"), "cpu")
    topk = load(exported("llava"), "cpu", bundle).encode(IMAGE).keep
    assert np.array_equal(topk, plain.encode(IMAGE, strategy="topk").keep)
    assert none.encode(IMAGE).keep.all()
    assert np.array_equal(none.encode(IMAGE, strategy="dpp").keep, plain.encode(IMAGE).keep)


def test_the_command(exported, command, name):
    engine, encode = load(exported(name), "cpu"), ["encode", exported(name), "a.png"]
    options = ["--strategy", "topk", "--invert", "--logit-shift", "-2", "--picture", "mask.png"]
    assert command(main, *encode, "--out", "first.npz", *options)[0] == 0
    first = np.load("first.npz")
    expected = engine.encode("a.png", strategy="topk", invert=True, logit_shift=-2)
    assert np.array_equal(first["embeddings"], expected.embeddings)
    np.save("keep.npy", np.asfortranarray(first["keep"]))
    assert (
        command(main, *encode, "--out", "b.npz", "--keep", "keep.npy", "--logit-shift", -2)[0] == 0
    )
    assert relative_error(np.load("b.npz")["embeddings"], first["embeddings"]) < 1e-5
    status, _, err = command(main, *encode, "--out", "c.npz", "--keep", "first.npz")
    assert status == 1 and "first.npz is not a whole .npy file" in err
