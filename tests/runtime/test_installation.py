"""Libraries that are installed badly, or that refuse a graph."""

import sys
from pathlib import Path

import numpy as np
import pytest

from focus_runtime import FocusError, UnavailableError, load
from focus_runtime.backends import sessions
from tests.support.pictures import picture, relative_error

WORKING = "InferenceSession = object"
TO_GPU = r"then `pip install 'onnxruntime-gpu\[cuda,cudnn\]'`"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """`install(wheels, source)` fakes them, with that source in the package's `__init__.py`."""

    def write(wheels, source=WORKING, *, folder=True, package="onnxruntime", site="site"):
        for wheel in wheels:
            info = tmp_path / site / f"{wheel.replace('-', '_')}-1.23.0.dist-info"
            info.mkdir(parents=True)
            (info / "METADATA").write_text(f"Name: {wheel}\nVersion: 1.23.0\n")
            (info / "RECORD").write_text(f"{package}/__init__.py,,\n")
        if folder:
            (tmp_path / site / package / "capi").mkdir(parents=True)
        if source:
            (tmp_path / site / package / "__init__.py").write_text(source)
        others = [entry for entry in sys.path if not Path(entry, "onnxruntime").exists()]
        monkeypatch.setattr(sys, "path", [str(tmp_path / site), *others])
        sys.modules.pop("onnxruntime", None)
        sessions._check_installation.cache_clear()

    monkeypatch.setitem(sys.modules, "onnxruntime", sessions.onnxruntime())  # to be put back
    yield write
    sessions._check_installation.cache_clear()


def test_a_sound_installation_is_silent(install, caplog):
    install(["onnxruntime-gpu"], site="hidden")
    install(["onnxruntime-genai"], package="onnxruntime_genai")
    install(["onnxruntime"])
    assert sessions.onnxruntime().InferenceSession is object and not caplog.messages


@pytest.mark.parametrize(
    ("other", "wanted"),
    [
        ("onnxruntime-gpu", "'onnxruntime-gpu[cuda,cudnn]'"),
        ("onnxruntime-openvino", "onnxruntime-openvino"),
    ],
)
def test_two_wheels_that_work_give_one_warning(install, caplog, other, wanted):
    install(["onnxruntime", other])
    assert sessions.onnxruntime() is sessions.onnxruntime()
    (warning,) = caplog.messages
    assert f"`pip uninstall onnxruntime {other}`, then `pip install {wanted}`" in warning


def test_two_wheels_that_do_not_import_give_one_error(install, caplog):
    install(["onnxruntime", "onnxruntime-gpu"], "raise ImportError('undefined symbol')")
    with pytest.raises(FocusError, match=f"installed together.*{TO_GPU}"):
        sessions.onnxruntime()
    assert not caplog.messages


@pytest.mark.parametrize("folder", [True, False])
@pytest.mark.parametrize(
    ("wheel", "repair"),
    [("onnxruntime", "then `pip install onnxruntime`"), ("onnxruntime-gpu", TO_GPU)],
)
def test_a_gutted_wheel_stops_a_load(exported, install, no_gpu, wheel, repair, folder):
    engine = exported("llava")
    install([wheel], None, folder=folder)
    with pytest.raises(FocusError, match=f"^{wheel} has lost.*`pip uninstall {wheel}`, {repair}"):
        load(engine)


@pytest.mark.parametrize(
    ("wheels", "source", "message"),
    [
        ([], None, "Only remains.* Install onnxruntime"),
        (["onnxruntime-gpu"], "raise ImportError('no libcudart')", "no libcudart"),
    ],
)
def test_other_faults_are_not_put_down_to_a_clash(install, wheels, source, message):
    install(wheels, source)
    with pytest.raises(UnavailableError, match=message):
        sessions.onnxruntime()


def test_absent_cuda_libraries_leave_stdout_to_the_results(exported, fake_onnxruntime, capsys):
    engine, fake_onnxruntime.provider_starts = exported("llava"), False
    capsys.readouterr()
    with pytest.raises(UnavailableError, match="install the CUDA and cuDNN"):
        load(engine, "cuda")
    out, err = capsys.readouterr()
    assert not out and "Failed to load" in err


def test_a_cuda_provider_that_fails_gives_its_reason(exported, fake_onnxruntime):
    engine, fake_onnxruntime.error = exported("llava"), RuntimeError("out of memory")
    with pytest.raises(UnavailableError, match=r"stage1\.onnx on its CUDA provider: out of memory"):
        load(engine, "cuda")


def test_an_encoder_with_a_node_on_the_cpu_runs_uncaptured(exported, fake_onnxruntime):
    fake_onnxruntime.read_on_cpu.add("invert")
    cpu, gpu = (load(exported("llava"), backend) for backend in ("onnxruntime", "cuda"))
    for seed in range(3):
        ours, expected = (e.encode(picture(seed=seed), invert=seed == 2) for e in (gpu, cpu))
        assert np.array_equal(ours.keep, expected.keep)
        assert relative_error(ours.embeddings, expected.embeddings) < 1e-4


def test_openvino_refuses_a_folder_of_links_with_a_remedy(exported, has_openvino, tmp_path):
    for file in exported("llava").iterdir():
        (tmp_path / file.name).symlink_to(file)
    with pytest.raises(UnavailableError, match=r"outside its folder.*`cp -rL`"):
        load(tmp_path, "openvino")
