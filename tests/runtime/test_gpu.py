"""The GPU backends: on strict doubles everywhere, and for real where there is a GPU."""

import ctypes
import gc
import itertools
import sys

import numpy as np
import pytest
import torch

from focus_export.export import export
from focus_runtime import FocusError, MismatchError, UnavailableError, load
from focus_runtime.build import build_engines
from focus_runtime.cli import main
from focus_runtime.cuda import dlpack
from focus_runtime.manifest import read_manifest
from focus_runtime.masking import Masking
from focus_runtime.preprocessing import Tiles
from tests.support.checkpoints import TINY_LAYERS
from tests.support.fake_stage import DOUBLES
from tests.support.pictures import picture, relative_error


def test_equals_the_cpu_on_new_images_and_ratios(exported, on_gpu, family):
    """Shapes repeat and change, so graphs are captured, replayed and dropped."""
    cpu = load(exported(family), "onnxruntime")
    gpu = on_gpu(family)
    for seed, ratio in enumerate([0.5, 0.5, 0.5, 0, 0, 0.01, 0.8, 0.8, 0.5, 0.5]):
        image = picture(200, 150 if seed < 3 else 40, seed)
        ours, expected = gpu.encode(image, ratio=ratio), cpu.encode(image, ratio=ratio)
        assert np.array_equal(ours.keep, expected.keep)
        assert relative_error(ours.embeddings, expected.embeddings) < 1e-4


def test_a_host_with_only_pytorch_exports_and_runs_on_it(models, fake_torch, tmp_path, monkeypatch):
    for library in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, library, None)
    written = export("llava", tmp_path / "engine", model=str(models["llava"]), **TINY_LAYERS)
    assert (written.manifest.target, written.manifest.precision) == ("cuda", "fp16")
    assert "PyTorch" in written.verification.backend and "Test GPU" in written.verification.backend
    assert load(tmp_path / "engine").backend.name == "torch"


@pytest.mark.parametrize("name", ["llava", "qwen2.5-vl"])
def test_every_way_of_masking_equals_the_cpu(exported, on_gpu, name):
    """Each runs twice, so that a captured graph meets other values at the same shapes."""
    cpu, gpu = load(exported(name, "tensorrt"), "onnxruntime"), on_gpu(name)
    own = np.random.default_rng(0).random(cpu.encode(picture()).keep.shape) < 0.3
    ways = [{}, {"strategy": "topk"}, {"invert": True}, {"logit_shift": -1}, {"logit_shift": 2}]
    for options in [*ways, {"keep": own}, {"keep": ~own, "invert": True}, {}]:
        for seed in range(2):
            ours, expected = (e.encode(picture(seed=seed), **options) for e in (gpu, cpu))
            assert np.array_equal(ours.keep, expected.keep)
            assert relative_error(ours.embeddings, expected.embeddings) < 1e-4


def test_images_of_any_size_need_no_new_memory(exported, on_gpu, request):
    """The largest takes the kernel's streaming path."""
    cpu, gpu = load(exported("qwen2.5-vl", "tensorrt"), "onnxruntime"), on_gpu("qwen2.5-vl")
    log = request.getfixturevalue("driver").log if "driver" in request.fixturenames else []
    log.clear()
    for size in [(1, 1), (168, 140), (140, 168), (900, 900), (3000, 15), (1, 1)]:
        ours, expected = (engine.encode(picture(*size), ratio=0.995) for engine in (gpu, cpu))
        assert ours.grid == expected.grid and np.array_equal(ours.keep, expected.keep)
        assert relative_error(ours.embeddings, expected.embeddings) < 1e-4
    assert "allocate" not in log


@pytest.mark.parametrize("name", ["llava", "qwen2.5-vl"])
def test_value_mean_equals_the_cpu(exported, on_gpu, name):
    cpu = load(exported(name, "tensorrt", strategy="value-mean"), "onnxruntime")
    ours, expected = (e.encode(picture()) for e in (on_gpu(name, strategy="value-mean"), cpu))
    assert np.array_equal(ours.keep, expected.keep)
    assert relative_error(ours.embeddings, expected.embeddings) < 1e-4


def test_one_more_than_the_profile_allows_is_split(on_gpu, family):
    engine = on_gpu(family)
    images = [picture(200, 40, seed) for seed in range(engine.backend.max_batch + 1)]
    tiles = Tiles(np.concatenate([engine.prepare(image).pixels for image in images])[:5], (1, 1))
    assert engine.backend.max_batch == 4
    whole = engine.backend.run(tiles, masking := Masking("dpp", 0.7))
    last = engine.backend.run(tiles[4:], masking)
    assert relative_error(whole.embeddings[4:], last.embeddings) < 1e-5
    for together, image in zip(engine.encode(images), images, strict=True):
        alone = engine.encode(image)
        assert np.array_equal(together.keep, alone.keep)
        assert relative_error(together.embeddings, alone.embeddings) < 1e-5


def test_half_precision_passes_the_probe(exported, on_gpu, family):
    expected = load(exported(family), "onnxruntime").encode(picture(), ratio=0).embeddings
    engine = on_gpu(family, "fp16")
    assert engine.backend.precision == "fp16"
    assert 1e-5 < relative_error(engine.encode(picture(), ratio=0).embeddings, expected) < 0.01


@pytest.mark.parametrize("on_gpu", DOUBLES, indirect=True)
def test_nothing_is_copied_or_awaited_between_the_stages(on_gpu, driver):
    engine = on_gpu("llava")

    def steps(engine):
        driver.log.clear()
        engine.encode(picture(), ratio=0.5)
        return [step for step, _ in itertools.groupby(driver.log)]

    assert steps(engine) == ["upload", "stage", "kernel", "stage", "download", "wait"]
    assert "capture" in steps(engine)
    assert steps(engine) == ["upload", "graph", "download", "wait"]
    assert driver.log.count("graph") == (3 if engine.backend.name == "cuda" else 1)
    assert driver.depth == 0
    del engine
    gc.collect()
    assert not driver.memory


@pytest.mark.parametrize("on_gpu", DOUBLES[:1], indirect=True)
def test_results_stay_on_the_device_on_request(on_gpu, driver):
    engine = on_gpu("llava")
    images = [picture(seed=n) for n in range(2)]
    expected = engine.encode(images)[1].embeddings
    array = engine.encode(images, on_device=True)[1].embeddings
    assert array.__dlpack_device__() == (2, 0)
    capsule = array.__dlpack__(stream=1, max_version=(1, 0))
    engine.encode(images[::-1])
    del array, engine
    gc.collect()
    # The fake GPU's memory is the host's, so torch can read it once it is labelled so.
    device = (ctypes.c_int32 * 2).from_address(dlpack._capsule_pointer(capsule, b"dltensor") + 8)
    assert list(device) == [2, 0]
    device[0] = 1
    tensor = torch.from_dlpack(capsule)
    assert len(driver.memory) == 1 and np.array_equal(tensor.numpy(), expected)
    del tensor, capsule
    assert not driver.memory


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with CUDA")
@pytest.mark.parametrize("on_gpu", ["real tensorrt", "real cuda", "real torch"], indirect=True)
def test_torch_takes_results_on_the_device(on_gpu):
    engine = on_gpu("llava")
    tensor = torch.from_dlpack(engine.encode(picture(), on_device=True).embeddings)
    assert tensor.is_cuda
    assert np.array_equal(tensor.cpu().numpy(), engine.encode(picture()).embeddings)


@pytest.fixture
def portable(copied, empty_cache):
    """Built by the real TensorRT-RTX with no GPU. Ask for it before `install_tensorrt`."""
    return copied("llava", "tensorrt", "fp16")


def test_a_portable_engine_is_the_automatic_choice(portable, install_tensorrt):
    install_tensorrt()
    assert load(portable).backend.name == "tensorrt"


@pytest.mark.parametrize(
    ("library", "version", "gpu", "here"),
    [
        ("tensorrt_rtx", "9.9.9", ("Test GPU", 86), "TensorRT-RTX 9.9.9 and Test GPU"),
        ("tensorrt_rtx", None, ("Turing", 75), r"Turing \(SM 7.5\)"),
        ("tensorrt", "11.0.0", ("H100", 90), "TensorRT 11.0.0 and H100"),
    ],
)
def test_another_version_or_gpu_names_both_and_the_remedy(
    portable, install_tensorrt, driver, library, version, gpu, here
):
    built = str(read_manifest(portable).builds[0])
    install_tensorrt(library, version)
    driver.name, driver.capability = gpu
    with pytest.raises(FocusError, match=f"{built}.*{here}.*focus-run build {portable}"):
        load(portable)
    assert main(["build", str(portable)]) == 0
    assert load(portable).backend.name == "tensorrt"
    driver.name = "Another"
    if library == "tensorrt":
        with pytest.raises(FocusError, match=r"for H100 \(SM 9.0\).*and Another"):
            load(portable)


def test_a_version_matches_with_or_without_its_build_number(portable, install_tensorrt):
    install_tensorrt("tensorrt", "10.3.0.26")
    build_engines(portable)
    install_tensorrt("tensorrt", "10.3.0")
    assert load(portable).backend.name == "tensorrt"


def test_building_again_replaces_only_the_same_gpus_engines(portable, install_tensorrt):
    for version in ("10.3.0", "10.4.0"):
        install_tensorrt("tensorrt", version)
        build_engines(portable)
    manifest = read_manifest(portable)
    assert [(b.library, b.gpu) for b in manifest.builds] == [
        ("tensorrt", "Test GPU (SM 8.6)"),
        ("tensorrt_rtx", None),
    ]
    assert {file.name for file in portable.iterdir()} == {"manifest.json", *manifest.files}
    assert len(manifest.files) == 11 and not list(portable.glob("*10.3.0*"))


@pytest.mark.parametrize(("output", "values"), [("embeddings", 64 * 48), ("importance", 65)])
def test_an_engine_that_computes_wrong_values_fails_the_probe(
    portable, install_tensorrt, driver, output, values
):
    def corrupt(stage, addresses):
        if output in stage.outputs:
            array = driver.view(addresses[output], values, np.float32)
            array[:] = array[::-1].copy()

    install_tensorrt().corrupt = corrupt
    before = sorted(portable.iterdir()), read_manifest(portable)
    for attempt in (load, build_engines):
        with pytest.raises(MismatchError, match="probe failed on TensorRT-RTX"):
            attempt(portable)
    assert (sorted(portable.iterdir()), read_manifest(portable)) == before


@pytest.mark.parametrize("method", ["set_input_shape", "set_tensor_address", "execute_async_v3"])
def test_a_false_from_tensorrt_is_an_error(portable, install_tensorrt, method):
    install_tensorrt().failing.add(method)
    with pytest.raises(FocusError, match=f"{method} failed"):
        load(portable)


def test_a_failure_during_capture_leaves_the_engine_usable(portable, install_tensorrt):
    double = install_tensorrt()
    engine = load(portable)
    expected = engine.encode(picture(), ratio=0.5).embeddings
    double.failing.add("execute_async_v3")
    with pytest.raises(FocusError):
        engine.encode(picture(), ratio=0.5)
    double.failing.clear()
    assert np.array_equal(engine.encode(picture(), ratio=0.5).embeddings, expected)


def test_the_double_refuses_calls_that_the_real_module_would(portable, install_tensorrt):
    install_tensorrt()
    backend = load(portable).backend
    context = backend._trt.contexts[0]
    with backend._device.current():
        for call in (
            lambda: context.execute_async_v3(),
            lambda: context.execute_async_v3(backend._device.stream),
            lambda: context.set_input_shape(0, (1, 2)),
        ):
            with pytest.raises(AssertionError, match="is not in"):
                call()
    with pytest.raises(AttributeError):
        context.no_such_setting = 1


def test_rtx_is_not_used_on_a_gpu_that_it_lacks(portable, install_tensorrt, driver):
    install_tensorrt()
    driver.name, driver.capability = "H100", 90
    with pytest.raises(UnavailableError, match=r"does not support H100.*`tensorrt` extra"):
        load(portable, "tensorrt")


def test_a_cuda_provider_that_does_not_start_is_an_error(portable, fake_onnxruntime):
    fake_onnxruntime.provider_starts = False
    with pytest.raises(UnavailableError, match="could not start its CUDA provider"):
        load(portable, "cuda")


def test_the_default_export_on_a_gpu_is_verified_on_tensorrt(models, install_tensorrt, tmp_path):
    install_tensorrt("tensorrt")
    result = export("llava", tmp_path / "engine", model=str(models["llava"]), **TINY_LAYERS)
    assert (result.manifest.target, result.manifest.precision) == ("tensorrt", "fp16")
    assert result.verification.backend == "TensorRT 10.3.0, Test GPU (SM 8.6), fp16"
