"""A kill or a full disk at any point leaves the earlier result, or the new one, whole."""

import hashlib
import os
import resource
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from focus_calibration.tuning.search import Search
from focus_export import output_folder
from focus_export.cli import main
from focus_export.output_folder import publishing
from focus_runtime import FocusError, cli, load
from focus_runtime.build import build_engines
from focus_runtime.folder import open_folder
from focus_runtime.manifest import read_manifest
from tests.support.benchmarks import write_coco

LAYERS = ["--source-layers=1-2", "--focus-layers=3-4"]
CHANGES = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"}
watchers = []
sys.addaudithook(lambda event, given: watchers and event in CHANGES and watchers[0](event, given))


@contextmanager
def kills(copies):
    """Copies `work` as a kill would leave it before each change, or in a file's writing."""
    work, found = Path("work").absolute(), []

    def copy(event, given):
        path = (
            Path(os.fsdecode(given[0])).absolute()
            if isinstance(given[0], str | os.PathLike)
            else None
        )
        if event == "open" and not (
            path and work in path.parents and given[2] & (os.O_WRONLY | os.O_RDWR)
        ):
            return
        if event == "os.mkdir" and work not in path.parents:
            return
        watchers.clear()
        found.append(shutil.copytree(work, copies / str(len(found))))
        if event == "open" and path.parent.exists() and not path.is_dir():
            with (found[-1] / path.relative_to(work)).open(
                "ab" if given[2] & os.O_APPEND else "wb"
            ) as file:
                file.write(b'{"half')
        watchers.append(copy)

    watchers.append(copy)
    try:
        yield found
        assert watchers, "a copy failed"
    finally:
        watchers.clear()


@contextmanager
def room_for(size):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def engine_of(root):
    """The manifest, if every file matches it."""
    return {"engine": open_folder(root / "engine").manifest}


def files_of(*names):
    return lambda root: {
        name: hashlib.sha256((root / name).read_bytes()).digest() for name in names
    }


@pytest.fixture(params=["export", "build", "calibrate", "evaluate", "tune"])
def job(request, command, models, exported, monkeypatch):
    """Makes an earlier result in `work`. Gives what replaces it, and what reads it."""
    files = [*write_coco([["dog"], ["cow"]], photos=True), "--max-new-tokens=2"]
    Path("work").mkdir()
    monkeypatch.setattr(Search, "_is_promising", lambda *_: True)
    monkeypatch.setattr(Search, "is_confirmed", lambda *_: True)
    if request.param == "export":
        shutil.copytree(exported("llava"), "work/engine")
        arguments = (
            main,
            "llava",
            "--model",
            models["llava"],
            "--out=work/engine",
            "--precision=fp32",
            *LAYERS,
        )
        return SimpleNamespace(run=lambda: command(*arguments), read=engine_of)
    if request.param == "build":
        pytest.importorskip("tensorrt_rtx")
        shutil.copytree(Path(__file__).parent / "data/format-1/engine", "work/engine")
        return SimpleNamespace(
            run=lambda: command(cli.main, "build", "work/engine"), read=engine_of
        )
    arguments, earlier, later, read = {
        "calibrate": (
            ["calibrate", exported("mmada", max_pixels=128 * 128), files[2], "--out=work/b"],
            *("--heads=1", "--heads=2", files_of("b", "b.auc.png")),
        ),
        "evaluate": (
            ["evaluate", exported("llava"), "chair", *files, "--out=work"],
            *(
                "--ratio=0.1",
                "--ratio=0.95",
                files_of("on.jsonl", "off.jsonl", "result.json", "report.html"),
            ),
        ),
        "tune": (
            [
                "tune",
                exported("llava"),
                *files,
                "--out=work/b",
                "--strategies=topk",
                "--focus-layers=3-4",
            ],
            *("--ratios=0.1", "--ratios=0.9", files_of("b")),
        ),
    }[request.param]
    assert command(main, *arguments, earlier)[0] == 0
    return SimpleNamespace(run=lambda: command(main, *arguments, later), read=read)


def test_a_full_disk_and_a_kill_at_every_change(job, tmp_path):
    before = job.read(Path("work"))
    for size in (0, 300):
        with room_for(size):
            status, out, err = job.run()
        assert (status, out) == (1, "") and "Free some space" in err and "Traceback" not in err
        assert job.read(Path("work")) == before and not [*Path("work").rglob("*.partial")]

    with kills(tmp_path / "copies") as copies:
        assert job.run()[0] == 0
    after = job.read(Path("work"))
    assert after != before and len(copies) > 2
    for copy in copies:
        assert all(found in (before[name], after[name]) for name, found in job.read(copy).items())

    shutil.rmtree("work")
    copies[len(copies) // 2].rename("work")
    assert job.run()[0] == 0 and job.read(Path("work")).keys() == after.keys()
    if "engine" in after:  # where leftovers would be large
        listed = {"engine", "manifest.json", *read_manifest(Path("work/engine")).files}
        assert {path.name for path in Path("work").rglob("*")} == listed


def test_two_exports_to_one_folder_do_not_mix(exported, tmp_path):
    out, (first, second) = tmp_path / "engine", (exported("llava"), exported("smolvlm"))
    with publishing(out) as one:
        shutil.copytree(first, one, dirs_exist_ok=True)
        with publishing(out) as other:
            shutil.copytree(second, other, dirs_exist_ok=True)
        assert load(out, "onnxruntime").manifest.family == "smolvlm"
    assert load(out, "onnxruntime").manifest.family == "llava" and [*tmp_path.iterdir()] == [out]


def test_with_no_exchange_the_next_export_brings_back_the_earlier_folder(
    copied, tmp_path, monkeypatch
):
    monkeypatch.setattr(output_folder, "_exchange", lambda *_: False)
    monkeypatch.chdir(tmp_path)
    Path("work").mkdir()
    before = read_manifest(copied("llava").rename("work/engine"))
    with kills(tmp_path / "copies") as copies, publishing(Path("work/engine")) as new:
        (new / "new").touch()
    (between,) = (copy for copy in copies if not (copy / "engine").exists())
    with pytest.raises(KeyboardInterrupt), publishing(between / "engine"):
        raise KeyboardInterrupt
    assert open_folder(between / "engine").manifest == before


def test_a_build_does_not_overwrite_an_export_that_ended_meanwhile(
    copied, exported, install_tensorrt, monkeypatch
):
    install_tensorrt()
    folder = copied("llava", "tensorrt")

    def export_again(*_):
        with publishing(folder) as new:
            shutil.copytree(exported("smolvlm"), new, dirs_exist_ok=True)

    monkeypatch.setattr("focus_runtime.build.load_build", export_again)
    with pytest.raises(FocusError, match="meanwhile"):
        build_engines(folder)
    assert open_folder(folder).manifest == read_manifest(exported("smolvlm"))
