"""The Python interface, on the CPU backends."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace

from focus_runtime import BatchError, FocusError, ImageError, MismatchError, UnavailableError, load
from focus_runtime.backends import openvino
from focus_runtime.folder import write_manifest
from focus_runtime.manifest import read_manifest
from tests.support.pictures import picture, relative_error


def test_shapes_and_the_ratio_of_a_call(exported, backend):
    engine = load(exported("smolvlm"), backend)
    assert (engine.backend.name, engine.backend.precision) == (backend, "fp32")
    result = engine.encode(picture())
    assert (result.grid, result.keep.shape, result.keep.dtype) == ((3, 4), (13, 64), bool)
    assert (result.embeddings.shape, result.embeddings.dtype) == ((13 * 16, 48), np.float32)
    for ratio, kept in [(None, 41), (0, 64), (0.5, 32), (1, 1)]:
        assert set(engine.encode(picture(), ratio=ratio).keep.sum(axis=1)) == {kept}
    assert relative_error(result.embeddings, engine.encode(picture(), ratio=0).embeddings) > 0.01


def test_cls_is_always_kept(exported):
    engine = load(exported("llava"), "cpu")
    keep = np.concatenate([engine.encode(picture(seed=n), ratio=1).keep for n in range(4)])
    assert keep[:, 0].all() and keep.sum(axis=1).max() == 2


def test_every_kind_of_input_and_a_list(exported, family, backend, tmp_path):
    engine = load(exported(family), backend)
    picture().save(tmp_path / "a.png")
    alone = engine.encode(picture())
    before = alone.embeddings.copy()
    kinds = [str(tmp_path / "a.png"), tmp_path / "a.png", np.asarray(picture())]
    other, *same = engine.encode([picture(90, 300, seed=1), *kinds])
    assert all(np.array_equal(result.embeddings, before) for result in same)
    assert np.array_equal(other.embeddings, engine.encode(picture(90, 300, seed=1)).embeddings)
    assert np.array_equal(alone.embeddings, before)  # later calls left it alone
    assert engine.encode([]) == []


def test_a_bad_image_keeps_the_other_results(exported):
    engine = load(exported("llava"), "cpu")
    with pytest.raises(BatchError, match=r"absent\.jpg") as caught:
        engine.encode([picture(), "absent.jpg", picture(seed=1)])
    _, bad, last = caught.value.results
    assert isinstance(bad, ImageError)
    assert np.array_equal(last.embeddings, engine.encode(picture(seed=1)).embeddings)


def test_threads_share_an_engine_with_options_of_their_own(on_gpu):
    engine = on_gpu("llava")
    calls = [(picture(seed=n), {"ratio": n % 3 / 4, "invert": n % 3 == 2}) for n in range(16)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda call: engine.encode(call[0], **call[1]), calls))
    for ours, (image, options) in zip(together, calls, strict=True):
        assert np.array_equal(ours.embeddings, engine.encode(image, **options).embeddings)


def test_threads_share_an_engine(exported, backend):
    engine = load(exported("llava"), backend)
    images = [picture(seed=n) for n in range(16)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(engine.encode, images))
    for ours, serial in zip(together, engine.encode(images), strict=True):
        assert np.array_equal(ours.embeddings, serial.embeddings)


@pytest.mark.parametrize("name", ["cuda", "tensorrt"])
def test_a_gpu_that_is_asked_for_is_never_replaced(exported, no_gpu, name):
    with pytest.raises(UnavailableError, match="No NVIDIA GPU"):
        load(exported("llava"), name)


def test_auto_says_when_a_gpu_folder_runs_on_the_cpu(exported, no_gpu, caplog):
    assert load(exported("llava", "tensorrt", "fp16")).backend.name == "onnxruntime"
    assert "Using the CPU" in caplog.text and "No NVIDIA GPU" in caplog.text


def test_wrong_requests(exported):
    with pytest.raises(FocusError, match="Choose from auto"):
        load(exported("llava"), "tpu")
    with pytest.raises(FocusError, match="on_device needs a GPU"):
        load(exported("llava"), "cpu").encode(picture(), on_device=True)


@pytest.mark.parametrize(("error", "precision"), [(1.001, "bf16"), (2, "fp32")])
def test_bf16_is_the_default_only_while_it_passes_the_probe(
    copied, monkeypatch, empty_cache, has_openvino, error, precision
):
    folder, compile_graph = copied("llava"), openvino.compile_graph
    write_manifest(folder, replace(read_manifest(folder), precision="auto"))
    run_stage = openvino.OpenVino._run_stage
    asked = []

    def compile_and_record(path, *, bf16):
        asked.append(bf16)
        return compile_graph(path, bf16=bf16)

    def run_with_error(self, stage, feeds):
        scale = error if stage and self.precision == "bf16" else 1
        return [output * scale for output in run_stage(self, stage, feeds)]

    monkeypatch.setattr(openvino, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(openvino, "compile_graph", compile_and_record)
    monkeypatch.setattr(openvino.OpenVino, "_run_stage", run_with_error)
    assert load(folder, "openvino").backend.precision == precision
    assert asked[0] and asked[-1] == (precision == "bf16")


def test_a_result_that_is_not_finite_is_an_error(exported, monkeypatch):
    engine = load(exported("llava"), "onnxruntime")
    run_stage = engine.backend._run_stage

    def overflow(stage, feeds):
        if stage:
            feeds["features"][0, 3, 0] = np.inf
        return run_stage(stage, feeds)

    monkeypatch.setattr(engine.backend, "_run_stage", overflow)
    with pytest.raises(MismatchError, match="not finite"):
        engine.encode(picture())


def test_the_runtime_loads_no_heavy_library_and_no_telemetry(exported):
    code = f"""
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
import focus_runtime, numpy
assert not {{"onnxruntime", "openvino", "cuda", "tensorrt_rtx"}} & set(sys.modules)
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
focus_runtime.load({str(exported("llava"))!r}, "cpu").encode(numpy.zeros((9, 9, 3), "uint8"))
assert not {{"torch", "transformers", "onnx", "openvino_telemetry"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
