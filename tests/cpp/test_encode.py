"""Encoders in C++ against the Python runtime."""

import numpy as np
import pytest
from msgspec.structs import replace

from focus_export.export import export
from focus_runtime import load
from focus_runtime.bundle import read_bundle, write_bundle
from focus_runtime.masking import Masking
from focus_runtime.preprocessing import Tiles
from tests.support.cpp_host import BAD_FILE, ROOT
from tests.support.foreign import dinov2, saved
from tests.support.pictures import assert_same_result, picture

FAMILIES = ["llava", "shikra", "qwen2.5-vl", "internvl", "smolvlm"]
OPTIONS = [{}, {"ratio": 0}, {"ratio": 0.8}, {"ratio": 1}, {"strategy": "topk"}]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_equals_python(exported, installed, name, backend):
    engine = load(exported(name), backend)
    described = installed.load(exported(name), backend).backend
    assert described.split()[0] == engine.backend.description.split()[0]
    for image in (picture(), picture(90, 260, seed=1), picture(1, 1)):
        assert_same_result(installed.encode(image, bgr=True, gap=5), engine.encode(image))
    for options in OPTIONS:
        ours = installed.encode(engine.prepare(picture()), **options)
        assert_same_result(ours, engine.encode(picture(), **options))


@pytest.mark.parametrize("name", ["llava", "qwen2.5-vl"])
def test_value_mean(exported, host, name):
    folder = exported(name, "tensorrt", strategy="value-mean")
    engine = load(folder, "onnxruntime")
    host.load(folder)
    for options in ({}, {"ratio": 0.33}, {"strategy": "none"}):
        assert_same_result(host.encode(picture(), **options), engine.encode(picture(), **options))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_another_exporters_graph_with_registers(host, tmp_path):
    graph = saved(dinov2(registers=4), tmp_path / "given", dynamo=True)
    options = {"source_layers": (0, 0), "focus_layers": (1, 2), "precision": "fp32"}
    export("onnx", folder := tmp_path / "engine", model=str(graph), target="cpu", **options)
    host.load(folder)
    assert_same_result(host.encode(picture()), load(folder, "onnxruntime").encode(picture()))


def test_int8(exported, calibration_photos, installed, has_openvino):
    folder = exported("smolvlm", precision="int8", images=calibration_photos)
    assert "int8 and" in installed.load(folder, "openvino").backend
    assert_same_result(installed.encode(picture()), load(folder, "openvino").encode(picture()))


def test_a_folder_of_format_1(host):
    data = ROOT / "tests/data/format-1"
    host.load(data / "engine", bundle=data / "engine/default.bundle")
    ours, before = host.encode(data / "picture.png"), np.load(data / "result.npz")
    assert np.array_equal(ours.keep, before["keep"])
    assert np.abs(ours.embeddings - before["embeddings"]).max() <= 1e-5
    assert host.encode(picture(), ratio=0).keep.all()


def test_tiles_of_several_images_make_one_call(exported, host):
    engine, images = load(exported("llava"), "onnxruntime"), [picture(seed=n) for n in range(3)]
    host.load(exported("llava"))
    ours = host.encode(Tiles(np.concatenate([engine.prepare(i).pixels for i in images]), (1, 1)))
    theirs = np.concatenate([result.embeddings for result in engine.encode(images)])
    assert np.abs(ours.embeddings - theirs).max() <= 1e-5


def test_a_ratio_counts_as_it_is_written(exported, installed):
    installed.load(exported("smolvlm"))
    tiles = Tiles(np.load(exported("smolvlm") / "probe.npz")["pixels"], (1, 1))
    tokens = installed.encode(tiles).keep.size
    steps = [n / tokens for n in range(0, tokens + 1, 7)]
    for ratio in [0.9, 0.1, 5e-324, -0.0, *steps, *np.nextafter(steps, 0.5).tolist()]:
        assert installed.encode(tiles, ratio=ratio).keep.sum() == Masking("dpp", ratio).count(
            tokens
        )


def test_a_bundle_brings_its_recipe(exported, host, refused, tmp_path):
    folder, path = exported("llava"), tmp_path / "other.bundle"
    bundle = read_bundle(folder / "default.bundle")

    def load_with(**changes):
        write_bundle(path, replace(bundle, recipe=replace(bundle.recipe, **changes)))
        host.load(folder, bundle=path)

    load_with(ratio=0.25, strategy="topk")
    assert_same_result(host.encode(picture()), load(folder, "onnxruntime", path).encode(picture()))
    with refused(BAD_FILE, "layers are fixed"):
        load_with(focus_layers=(3, 3))
    with refused(BAD_FILE, "value-mean is fixed"):
        load_with(strategy="value-mean")
    with refused(BAD_FILE, "made for other weights"):
        host.load(exported("smolvlm"), bundle=path)


def test_auto_says_why_a_gpus_folder_runs_on_the_cpu(exported, host):
    info = host.load(exported("llava", "tensorrt", "fp16"), "auto")
    assert info.backend.endswith("CPU, fp16") and "No NVIDIA GPU" in info.warnings
    assert not info.on_gpu and not host.load(exported("llava"), "cpu").warnings


def test_threads_with_their_own_contexts_get_the_serial_result(exported, installed, backend):
    installed.load(exported("smolvlm"), backend)
    expected = load(exported("smolvlm"), backend).encode(picture())
    assert_same_result(installed.encode(picture(), workers=8), expected)


def test_memory_is_flat_over_ten_thousand_calls(installed):
    installed.load(ROOT / "tests/data/format-1/engine", threads=1)
    installed.encode(picture(40, 30), repeats=200)
    before = installed.ask("memory")
    installed.encode(picture(40, 30), repeats=10_000)
    after = installed.ask("memory")
    assert int(after.heap) - int(before.heap) < 10_000  # under a byte a call
    assert int(after.resident) - int(before.resident) < 1 << 20
