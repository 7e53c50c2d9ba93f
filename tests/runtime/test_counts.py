"""What guards our own speed: counts of operations, copies and allocations, which no load moves."""

import json
import math
import threading
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from focus_runtime import load
from focus_runtime.backends import onnxruntime_cpu, sessions
from focus_runtime.cli import main
from tests.support.decoders import TEXT_ONLY, masked
from tests.support.fake_stage import DOUBLES
from tests.support.pictures import picture


@pytest.fixture
def multiplications(monkeypatch, tmp_path):
    """`multiplications(folder, call)`: those of each product that ONNX Runtime's profile lists."""

    def count(folder, call):
        opened = []

        def profiled(path, options=None):
            options = options or sessions.session_options()
            options.graph_optimization_level = sessions.onnxruntime().GraphOptimizationLevel(0)
            options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / path.stem)
            opened.append(sessions.cpu_session(path, options))
            return opened[-1]

        load(folder, "onnxruntime")  # passes the probe, which is not to be counted
        with monkeypatch.context() as patch:
            patch.setattr(onnxruntime_cpu, "cpu_session", profiled)
            call(load(folder, "onnxruntime"))
        events = [
            e["args"] for s in opened for e in json.loads(Path(s.end_profiling()).read_text())
        ]
        return sum(
            math.prod(e["output_type_shape"][0]["float"]) * e["input_type_shape"][0]["float"][-1]
            for e in events
            if e.get("op_name") == "MatMul"
        )

    return count


def test_masking_saves_exactly_the_hidden_keys_work(exported, multiplications):
    manifest = load(folder := exported("llava"), "onnxruntime").manifest
    tokens, width, (first, last) = (
        manifest.shapes.tokens,
        manifest.shapes.width,
        manifest.recipe.focus_layers,
    )
    whole, part = (
        multiplications(folder, lambda x, r=r: x.encode(picture(), ratio=r)) for r in (0, 0.5)
    )
    hidden = tokens - (tokens // 2 + 1)
    assert whole - part == (last - first + 1) * hidden * 2 * (width * width + tokens * width)


@pytest.mark.parametrize("refresh", [1, 4])
def test_a_decoder_multiplies_no_more_than_its_steps_need(exported, multiplications, refresh):
    width, inner, layers = (TEXT_ONLY[name] for name in ("d_model", "mlp_hidden_size", "n_layers"))
    prompt, masks, needed = 100, 16, 0
    for step in range(8):
        fresh, rows = masks + prompt * (step % refresh == 0), masks - 2 * step
        each_query = 2 * width * width + 3 * width * inner + 2 * width * (prompt + masks)
        needed += layers * fresh * 2 * width * width + ((layers - 1) * fresh + rows) * each_query
        needed += rows * width * TEXT_ONLY["vocab_size"]
    found = multiplications(
        exported("llada"), lambda x: x.unmask(masked(prompt, masks), steps=8, refresh=refresh)
    )
    assert needed <= found <= 1.01 * needed


def test_openvino_keeps_the_tap_in_bf16(exported, has_openvino):
    backend = load(exported("smolvlm", precision=None), "openvino").backend
    if backend.precision != "bf16":
        pytest.skip("this CPU has no bf16")
    nodes = backend._stages[0].get_compiled_model().get_runtime_model().get_ops()
    kinds = Counter(
        (x.rt_info["layerType"].astype(str), x.rt_info["runtimePrecision"].astype(str))
        for x in nodes
    )
    assert kinds["MatMul", "bf16"] and not kinds["MatMul", "f32"]


@pytest.mark.parametrize("on_gpu", DOUBLES, indirect=True)
def test_a_warm_gpu_call_copies_only_its_inputs_and_results(on_gpu, driver):
    engine = on_gpu("llava")
    for _ in range(3):
        driver.log.clear()
        engine.encode(picture())
    counts = Counter(driver.log)
    assert [counts[name] for name in ("upload", "download", "wait", "allocate")] == [3, 4, 1, 0]


@pytest.mark.parametrize("on_gpu", DOUBLES[:1], indirect=True)
def test_a_cache_is_held_once_and_never_copied(on_gpu, driver):
    engine, ids = on_gpu("llada"), masked(200, 16)
    engine.unmask(ids, steps=8)
    before = sum(map(len, driver.memory.values()))
    for _ in range(2):
        driver.log.clear()
        engine.unmask(ids, steps=8, refresh=3)
    size = 2 * TEXT_ONLY["n_layers"] * 200 * TEXT_ONLY["d_model"] * 4
    assert 0.9 * size < sum(map(len, driver.memory.values())) - before < 1.5 * size
    assert (driver.log.count("allocate"), driver.log.count("copy")) == (0, 3 * 8)


def test_the_next_photo_is_read_while_the_backend_runs(exported, monkeypatch):
    engine, images = load(exported("llava"), "onnxruntime"), [picture(seed=n) for n in range(5)]
    expected = [engine.encode(image).embeddings for image in images]
    prepare, prepared, ahead = engine.prepare, threading.Semaphore(0), []
    monkeypatch.setattr(engine, "prepare", lambda image: (prepare(image), prepared.release())[0])

    def watch(part):
        if part == "stage 1" and len(ahead) < len(images) - 1:
            ahead.append(all(prepared.acquire(timeout=30) for _ in range(1 if ahead else 2)))
            assert not prepared.acquire(timeout=0.01)  # and none beyond the next

    engine.backend.watcher = watch
    assert np.array_equal([result.embeddings for result in engine.encode(images)], expected)
    assert ahead == [True] * 4


def test_an_iterator_is_not_read_ahead(exported):
    engine, frame = load(exported("llava"), "onnxruntime"), np.array(picture())
    frames = iter([frame, frame])
    next(engine.encode_each(frames))
    assert next(frames) is frame


def test_memory_is_flat_in_a_folders_photos(exported, command):
    def peak(count):
        (folder := Path(f"photos{count}")).mkdir()
        for number in range(count):
            (folder / f"{number:03}.png").symlink_to(Path("a.png").absolute())
        tracemalloc.start()
        try:
            assert command(main, "encode", exported("smolvlm"), folder, "--out=a.npz")[0] == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert np.load("a.npz")["image_0"] == "photos1/000.png"
    few, many = peak(4), peak(44)
    assert (many - few) / 40 < np.load("a.npz")["embeddings_43"].nbytes / 2
