"""A folder and its bundle as the release with format 1 wrote them, and that release's result."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from focus_runtime import FocusError, load
from focus_runtime.build import build_engines
from focus_runtime.manifest import read_manifest
from tests.support.pictures import picture, relative_error

DATA = Path(__file__).parents[1] / "data/format-1"


def assert_as_before(engine):
    ours, before = engine.encode(DATA / "picture.png"), np.load(DATA / "result.npz")
    assert np.array_equal(ours.keep, before["keep"])
    assert relative_error(ours.embeddings, before["embeddings"]) < 1e-5


def test_it_gives_the_same_result(backend):
    assert_as_before(engine := load(DATA / "engine", backend, DATA / "engine/default.bundle"))
    assert engine.encode(picture(), ratio=0).keep.all()
    assert engine.encode(picture(), strategy="topk", ratio=0.5).keep.sum() in (8, 9)
    with pytest.raises(FocusError, match="format 1 takes no"):
        engine.encode(picture(), invert=True)


def test_it_builds_and_runs_on_a_gpu(tmp_path, install_tensorrt):
    install_tensorrt()
    build_engines(folder := shutil.copytree(DATA / "engine", tmp_path / "engine"))
    assert read_manifest(folder).format_version == 1
    assert_as_before(load(folder, "tensorrt"))
