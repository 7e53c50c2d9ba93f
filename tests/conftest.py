"""Tiny checkpoints and their engine folders, made once, and machines with and without a GPU."""

import gc
import hashlib
import importlib
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from safetensors.numpy import load_file

from focus_calibration.calibrate import calibrate_on_records
from focus_export import tracing
from focus_export.decoders.export import export as export_decoder
from focus_export.export import export
from focus_export.repository import fingerprint
from focus_runtime import UnavailableError, build, load
from focus_runtime.backends.openvino import openvino
from focus_runtime.build import build_engines
from focus_runtime.cuda import device
from tests.support import checkpoints, decoders, layouts
from tests.support.checkpoints import TINY_LAYERS
from tests.support.fake_stage import DOUBLES
from tests.support.pictures import picture

SHARED = Path(__file__).parents[2] / "shared"


def pytest_collection_finish():
    """Walking torch's and transformers' own objects at each collection would slow the run."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def each_model_is_traced_once():
    """Tracing is most of a tiny export's time, and is the same for every target and recipe."""
    to_onnx, graphs = tracing.to_onnx, {}

    def remembered(module, examples, *arguments):
        tensors = module.state_dict()
        # transformers makes up the stub of an encoder's language model anew at each load.
        known = {n: x for n, x in tensors.items() if not x.is_meta and "language_model" not in n}
        config = getattr(getattr(module, "model", None), "config", None)
        shapes = [x.shape for x in (*tensors.values(), *examples.values())]
        key = repr((module, config, shapes, fingerprint(known), arguments))
        if key not in graphs:
            graphs[key] = to_onnx(module, examples, *arguments)
        return graphs[key].clone()

    with pytest.MonkeyPatch.context() as patch:
        for user in ("tracing", "decoders.tracing", "decoders.image_tokenizer"):
            patch.setattr(f"focus_export.{user}.to_onnx", remembered)
        yield


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(key, write)`: a path that `write` fills the first time that any process asks."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def get(key, write):
        folder = root / f"once-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
        with FileLock(f"{folder}.lock"):
            if not (folder / "done").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                write(folder / "made")
                (folder / "done").touch()
        return folder / "made"

    return get


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the sample images in ../shared are not here")
    return SHARED


@pytest.fixture(scope="session")
def models(once):
    """By family, then any word for the layout."""
    writers = {
        "llava": lambda out: checkpoints.add_llava_tokenizer(checkpoints.write_llava(out)),
        "llava original": lambda out: layouts.write_original(out, "llava"),
        "shikra": lambda out: layouts.write_original(out, "shikra"),
        "qwen2.5-vl": layouts.write_qwen,
        "internvl": layouts.write_internvl,
        "internvl large": lambda out: layouts.write_internvl(out, like_6b=True),
        "internvl hf": layouts.write_internvl_hf,
        "smolvlm": lambda out: checkpoints.add_smolvlm_tokenizer(checkpoints.write_smolvlm(out)),
    }
    return {name: once(name, write) for name, write in writers.items()}


@pytest.fixture(params=["llava", "smolvlm"])
def family(request):
    return request.param


def hide_gpu(patch):
    def no_driver():
        raise UnavailableError("No NVIDIA GPU with a working driver was found.")

    patch.setattr(device, "load_driver", no_driver)


@pytest.fixture
def no_gpu(monkeypatch):
    hide_gpu(monkeypatch)


@pytest.fixture(scope="session")
def decoder_models(tmp_path_factory):
    """The options that export each decoder family. llada has no tokenizer."""
    root = tmp_path_factory.mktemp("decoders")
    return {
        "llada": {"model": str(decoders.write_decoder(root / "llada"))},
        "mmada": decoders.write_mmada(root),
        "lumina": decoders.write_lumina(root),
    }


@pytest.fixture(scope="session")
def exported(models, decoder_models, once):
    """`exported(name, **options)`: a folder made with no GPU. Copy it before changing it."""

    def get(name, target="cpu", precision="fp32", **options):
        # The other backends of a real GPU need only the graphs.
        graphs_only = target == "tensorrt" and not importlib.util.find_spec("tensorrt_rtx")
        if graphs_only and "real " not in os.environ["PYTEST_CURRENT_TEST"]:
            pytest.skip("needs TensorRT-RTX")
        key = (name, target, precision, *sorted(options.items()))
        if name in decoder_models:
            run, options = export_decoder, decoder_models[name] | options
        else:
            defaults = {"model": str(models[name]), "max_batch": 4, **TINY_LAYERS}
            if (name, target) == ("qwen2.5-vl", "tensorrt"):
                defaults["max_pixels"] = 700 * 700  # the fake GPU's memory is the host's
            # One token of a tiny model's 26 is 4%, too coarse for bf16's 97% agreement.
            run, options = export, defaults | options | {"verify": precision != "bf16"}

        def write(out):
            with pytest.MonkeyPatch.context() as patch:
                hide_gpu(patch)
                if graphs_only:
                    patch.setattr("focus_export.targets.find_builder", lambda: (None, None))
                    patch.setattr("focus_export.publishing.build_engines", lambda folder: None)
                run(name.split()[0], out, target=target, precision=precision, **options)

        return once(key, write)

    return get


@pytest.fixture(scope="session")
def calibration_photos(once):
    def write(folder):
        folder.mkdir()
        for seed in range(6):
            picture(seed=100 + seed).save(folder / f"{seed}.png")

    return once("calibration photos", write)


@pytest.fixture(scope="session", params=["mmada", "lumina"])
def golden(request, shared, exported, tmp_path_factory):
    """A folder, its bundle, and what the methods' authors' own code gave."""
    source = shared / "golden" / request.param
    folder = exported("llada", model=str(source))
    degraded = {scale: source / f"{scale}.npy" for scale in ("global", "instance")}
    out = tmp_path_factory.mktemp("golden") / "uvc.bundle"
    bundle = calibrate_on_records(folder, source / "clean.npy", degraded, out, heads=3, strength=4)
    return folder, bundle, load_file(source / "expected.safetensors")


@pytest.fixture
def copied(exported, tmp_path):
    return lambda *arguments, **options: shutil.copytree(
        exported(*arguments, **options), tmp_path / "engine"
    )


@pytest.fixture
def command(tmp_path, monkeypatch, capsys, no_gpu):
    """Runs a `main` in a folder with a.png and b.png. Gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    picture().save("a.png")
    picture(seed=1).save("b.png")

    def call(main, *arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return call


@pytest.fixture
def driver(monkeypatch):
    """A fake GPU."""
    pytest.importorskip("cuda.bindings")
    from tests.support.fake_cuda import FakeDriver

    fake = FakeDriver()
    monkeypatch.setattr(device, "load_driver", lambda: fake)
    return fake


@pytest.fixture
def real_gpu():
    try:
        return device.find_gpu()
    except UnavailableError:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def install_tensorrt(driver, monkeypatch, tmp_path, once):
    """Makes a double the only TensorRT there is. The real RTX library builds for either name."""
    rtx = pytest.importorskip("tensorrt_rtx")
    standard = importlib.import_module("tensorrt") if importlib.util.find_spec("tensorrt") else None
    from tests.support.fake_tensorrt import FakeTensorRt

    build_graph = build.build_graph

    def built_once(library, gpu, path, manifest):
        graph = [record for name, record in manifest.files.items() if name.startswith(path.name)]
        key = (str(library), gpu, graph, manifest.shapes, manifest.precision)
        arguments = library, gpu, path, manifest
        return once(key, lambda out: out.write_bytes(build_graph(*arguments))).read_bytes()

    monkeypatch.setattr(build, "build_graph", built_once)

    def install(name="tensorrt_rtx", version=None):
        signatures = standard if name == "tensorrt" else None
        version = version or ("10.3.0" if name == "tensorrt" else None)
        double = FakeTensorRt(rtx, driver, tmp_path, version, signatures)
        for each in ("tensorrt", "tensorrt_rtx"):
            monkeypatch.setitem(sys.modules, each, double if each == name else None)
        return double

    return install


@pytest.fixture
def fake_onnxruntime(driver, monkeypatch):
    from tests.support.fake_onnxruntime import FakeOnnxRuntime

    monkeypatch.setitem(sys.modules, "onnxruntime", double := FakeOnnxRuntime(driver))
    return double


@pytest.fixture
def fake_torch(driver, monkeypatch):
    from tests.support.fake_torch import install

    install(driver, monkeypatch)


@pytest.fixture(params=[*DOUBLES, "real tensorrt", "real cuda", "real torch"])
def on_gpu(request, copied, empty_cache):
    """`on_gpu(family, precision)` loads a folder that was exported for a GPU."""

    def open_engine(family, precision="fp32", **options):
        folder = copied(family, "tensorrt", precision, **options)
        if request.param.startswith("real"):
            request.getfixturevalue("real_gpu")
        elif request.param == "cuda":
            request.getfixturevalue("fake_onnxruntime")
        elif request.param == "torch":
            request.getfixturevalue("fake_torch")
        else:
            request.getfixturevalue("install_tensorrt")(request.param)
        backend = request.param.removeprefix("real ").removesuffix("_rtx")
        try:
            if backend == "tensorrt":
                build_engines(folder)
            return load(folder, backend)
        except UnavailableError as error:
            if request.param in DOUBLES:
                raise
            pytest.skip(str(error))

    return open_engine


@pytest.fixture
def has_openvino():
    try:
        openvino()
    except UnavailableError:
        pytest.skip("OpenVINO is not installed on this platform")


@pytest.fixture(params=["openvino", "onnxruntime"])
def backend(request):
    if request.param == "openvino":
        request.getfixturevalue("has_openvino")
    return request.param
