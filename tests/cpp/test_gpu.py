"""The C++ GPU backends: on doubles under the sanitizers, and for real where there is a GPU."""

import itertools
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from focus_runtime import load
from focus_runtime.backends import stages
from focus_runtime.decoding import tensors
from focus_runtime.folder import open_folder, write_manifest
from focus_runtime.manifest import read_manifest
from tests.support.cpp_host import (
    BAD_ARGUMENT,
    BAD_FILE,
    FAILURE,
    MISMATCH,
    ROOT,
    UNAVAILABLE,
    HostError,
)
from tests.support.decoders import masked
from tests.support.pictures import assert_same_result, picture

DOUBLES = ["tensorrt", "cuda"]
GPU = "Double"


@pytest.fixture
def doubles(host):
    host.ask("doubles", gpu=GPU)
    return host


@pytest.fixture(params=[*DOUBLES, "real tensorrt", "real cuda"])
def on_gpu(request, copied):
    """`on_gpu(family)` gives a host that has loaded it, and Python's engine on the CPU."""
    is_real, backend = request.param not in DOUBLES, request.param.split()[-1]
    if is_real:
        request.getfixturevalue("real_gpu")
    host = request.getfixturevalue("installed" if is_real else "doubles")

    def open_engine(name, **options):
        folder = copied(name, "tensorrt")
        try:
            if backend == "tensorrt":
                host.ask("build", folder=folder)
            assert host.load(folder, backend, **options).on_gpu
        except HostError as error:
            if is_real and error.kind == UNAVAILABLE:
                pytest.skip(str(error))
            raise
        return host, load(folder, "onnxruntime")

    return open_engine


def calls(host, **settings):
    return [kind for kind, _ in itertools.groupby(host.ask("doubles", **settings).calls.split())]


@pytest.mark.parametrize("name", ["llava", "smolvlm", "qwen2.5-vl"])
def test_an_encoder_equals_python_as_calls_change_and_repeat(on_gpu, name):
    host, engine = on_gpu(name)
    for options in ({}, {"ratio": 0.2}, {"ratio": 0.2, "strategy": "topk"}, {"ratio": 0}, {}):
        for image in (picture(), picture(seed=1), picture(seed=2), picture(60, 200)):
            assert_same_result(host.encode(image, **options), engine.encode(image, **options))


@pytest.mark.parametrize("on_gpu", ["cuda"], indirect=True)
@pytest.mark.parametrize("side", [476, 644], ids=["panels of 16", "streaming"])
def test_the_kernels_other_forms(on_gpu, side):
    host, engine = on_gpu("qwen2.5-vl")
    image = picture(side, side)
    assert_same_result(host.encode(image, ratio=0.99), engine.encode(image, ratio=0.99))


def test_the_hosts_stream_and_device_buffers(on_gpu, refused):
    host, engine = on_gpu("smolvlm", stream=1)
    for image in (picture(seed=n) for n in range(3)):
        assert_same_result(host.encode(engine.prepare(image), on_device=1), engine.encode(image))
    with refused(BAD_ARGUMENT, "is in the GPU's memory"):
        host.encode(engine.prepare(image), on_device=1, claimed_memory=0)


def test_a_decoder_equals_python(on_gpu):
    host, engine = on_gpu("llada")
    for ids, options in [
        (masked(3, 9), {"steps": 5, "block": 4}),
        (masked(40, 6), {"steps": 3, "guidance": 2.0}),
        (masked(5, 300), {"steps": 5, "block": 300}),
    ]:
        assert np.array_equal(host.unmask(ids, **options), engine.unmask(ids, **options))


@pytest.mark.parametrize("on_gpu", DOUBLES, indirect=True)
@pytest.mark.parametrize("name", ["smolvlm", "qwen2.5-vl", "llada"])
def test_no_call_allocates_on_the_device_and_all_is_freed(on_gpu, name):
    host, _ = on_gpu(name)
    assert "allocate" in calls(host)
    if name == "llada":
        host.unmask(masked(3, 2))
        host.unmask(masked(50, 200), steps=2, block=200, guidance=1, temperature=1)
    else:
        for size, options in (
            ((9, 9), {}),
            ((300, 90), {"ratio": 0}),
            ((300, 300), {"strategy": "topk"}),
        ):
            host.encode(picture(*size), **options)
    assert "stage" in (made := calls(host)) and "allocate" not in made
    host.ask("unload")
    assert host.ask("doubles").live == "0"


@pytest.mark.parametrize("on_gpu", ["tensorrt"], indirect=True)
def test_a_repeated_call_is_one_graph_with_no_wait_inside(on_gpu):
    host, _ = on_gpu("llava")
    calls(host)
    for expected in (["stage", "kernel", "stage"], ["capture", "graph"], ["graph"]):
        host.encode(picture())
        assert calls(host) == ["upload", *expected, "download", "wait"]


@pytest.mark.parametrize("on_gpu", ["tensorrt"], indirect=True)
def test_a_call_whose_capture_is_spoilt_runs_plainly(on_gpu):
    host, engine = on_gpu("llava")
    host.encode(picture())
    for spoil, expected in ((1, ["stage", "kernel", "stage"]), (0, ["graph"])):
        calls(host, spoil=spoil)
        image = picture(seed=1 + spoil)
        assert_same_result(host.encode(image), engine.encode(image))
        assert calls(host) == ["upload", "capture", *expected, "download", "wait"]


@pytest.mark.parametrize("on_gpu", DOUBLES, indirect=True)
def test_ids_stay_on_the_device_between_steps(on_gpu):
    host, _ = on_gpu("llada")
    for _ in range(2):  # the second finds its shapes in place
        calls(host)
        host.unmask(masked(9, 16), steps=8)
    made = calls(host)
    assert made.count("stage") == 16 and made.index("download") == len(made) - 4
    assert "wait" not in made[:-4]


@pytest.mark.parametrize(
    ("on_gpu", "failing"),
    [
        *(
            ("tensorrt", call)
            for call in ("enqueueV3", "setInputShape", "cudaLaunchKernel", "cudaGraphLaunch")
        ),
        *(("cuda", call) for call in ("Run", "cudaMemcpyAsync", "cudaEventRecord")),
    ],
    indirect=["on_gpu"],
)
def test_a_context_outlives_a_failure_at_any_point(on_gpu, refused, failing):
    host, engine = on_gpu("llava")
    for after, ratio in enumerate([0.1, 0.2, 0.3, 0.4]):
        host.ask("doubles", fail=failing, after=after)
        with refused(FAILURE, "told to fail"):
            for other in (ratio, 0.7):
                host.encode(picture(), ratio=other, repeats=5)
        for seed in range(3):
            image = picture(seed=seed)
            assert_same_result(host.encode(image, ratio=ratio), engine.encode(image, ratio=ratio))


@pytest.mark.parametrize("on_gpu", ["tensorrt"], indirect=True)
@pytest.mark.parametrize("tensor", ["importance", "total"])
def test_an_overflow_is_an_error(on_gpu, refused, tensor):
    host, _ = on_gpu("llava")
    host.ask("doubles", overflow=tensor)
    with refused(MISMATCH, "not finite"):
        host.encode(picture())


def test_running_out_of_device_memory_leaks_none(exported, doubles, refused):
    for after in (0, 3, 8):
        doubles.ask("doubles", fail="cudaMalloc", after=after)
        with refused(FAILURE, "cudaMalloc failed"):
            doubles.load(exported("llava"), "cuda")
        doubles.ask("unload")
        assert doubles.ask("doubles").live == "0"


def test_a_gpu_backend_that_was_asked_for_is_never_the_cpu(exported, host, refused):
    for backend in DOUBLES:
        with refused(UNAVAILABLE, "No NVIDIA GPU"):
            host.load(exported("llava"), backend)
    host.ask("doubles", gpu=GPU, fail="CreateCUDAProviderOptions")
    with refused(UNAVAILABLE, "cannot start its CUDA provider"):
        host.load(exported("llava"), "cuda")
    assert GPU in host.load(exported("llava"), "auto").backend


@pytest.mark.parametrize("name", ["llava", "qwen2.5-vl", "internvl", "smolvlm", "mmada", "lumina"])
def test_engines_are_built_for_pythons_profiles_under_the_cap(copied, doubles, name):
    doubles.ask("build", folder=(folder := copied(name)), memory=3 << 30)
    manifest = open_folder(folder).manifest
    profile = tensors.profile if name in ("mmada", "lumina") else stages.profile
    for graph, engine in zip(manifest.graphs, manifest.builds[0].stages, strict=True):
        _, settings, *inputs = (folder / engine).read_text().splitlines()
        assert settings == f"2 0 {3 << 30} {2 << 30}"  # strongly typed, no TF32, the two pools
        limits = profile(manifest, graph)
        expected = [
            (key, *(size for shapes in limits for size in shapes[key])) for key in limits[0]
        ]
        assert inputs == sorted(" ".join(map(str, row)) for row in expected)


def test_a_build_replaces_only_its_own_kind(copied, doubles, refused):
    folder = copied("llava", "tensorrt", "fp16")
    (portable,) = read_manifest(folder).builds
    with refused(BAD_FILE, f"built by TensorRT-RTX.*TensorRT 10.3.0.26 for {GPU}.*focus-build"):
        doubles.load(folder, "auto")
    for gpu, memory in ((GPU, 1 << 30), ("Other", 1 << 30), (GPU, 2 << 30)):
        doubles.ask("doubles", gpu=gpu)
        doubles.ask("build", folder=folder, memory=memory)
    manifest = open_folder(folder).manifest
    assert [build.gpu for build in manifest.builds] == [f"{GPU} (SM 8.6)", "Other (SM 8.6)", None]
    assert manifest.builds[2] == portable
    assert {path.name for path in folder.iterdir()} == {"manifest.json", *manifest.files}
    assert len([name for name in manifest.files if name.endswith(".engine")]) == 6
    assert doubles.load(folder, "auto").backend == f"TensorRT 10.3.0.26, {GPU} (SM 8.6), fp16"

    write_manifest(
        folder, replace(manifest, builds=(replace(manifest.builds[0], version="10.3.0"),))
    )
    assert doubles.load(folder, "tensorrt").on_gpu  # as Python's bindings spell that release
    write_manifest(
        folder, replace(manifest, builds=(replace(manifest.builds[0], version="10.3.1"),))
    )
    with refused(BAD_FILE, r"built by TensorRT 10\.3\.1"):
        doubles.load(folder, "tensorrt")


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ({"fail": "buildSerializedNetwork", "after": 1}, FAILURE, "(?s)stage2.*told to fail"),
        ({"fail": "deserializeCudaEngine"}, FAILURE, "cannot load"),
        ({"scale": "embeddings"}, MISMATCH, "The probe failed on TensorRT"),
    ],
)
def test_a_failed_build_leaves_the_folder_as_it_was(copied, doubles, refused, fault, kind, words):
    doubles.ask("build", folder=(folder := copied("llava")))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    doubles.ask("doubles", **fault)
    with refused(kind, words):
        doubles.ask("build", folder=folder, memory=1 << 30)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_folder_of_format_1_builds_and_runs(doubles, tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/format-1/engine", tmp_path / "engine")
    doubles.ask("build", folder=folder)
    doubles.load(folder, "tensorrt")
    assert read_manifest(folder).format_version == 1
    assert_same_result(doubles.encode(picture()), load(folder, "onnxruntime").encode(picture()))


@pytest.mark.parametrize("backend", ["onnxruntime", *DOUBLES])
@pytest.mark.parametrize("name", ["llava", "llada"])
def test_threads_share_an_engine_under_the_thread_sanitizer(copied, start, name, backend):
    host, folder = start("thread"), copied(name)
    host.ask("doubles", gpu=GPU)
    host.ask("build", folder=folder)
    host.load(folder, backend, threads=2)
    if name == "llava":  # large enough to be resized in parts
        assert host.encode(picture(800, 600), workers=4).keep.any()
    else:
        assert len(host.unmask(masked(5, 4), steps=2, workers=4)) == 9
