"""A decoder's folder as the release with format 2 wrote it, and that release's result."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from focus_runtime import FocusError, load
from focus_runtime.build import build_engines

DATA = Path(__file__).parents[1] / "data/format-2"


def assert_as_before(engine):
    before = np.load(DATA / "result.npz")
    assert np.array_equal(engine.unmask(before["ids"], steps=4, guidance=1.0), before["filled"])


def test_it_gives_the_same_result(backend):
    assert_as_before(engine := load(DATA / "engine", backend))
    with pytest.raises(FocusError, match="format 2 takes no refresh"):
        engine.unmask([1, engine.manifest.mask_id], refresh=2)


def test_it_builds_and_runs_on_a_gpu(tmp_path, install_tensorrt):
    install_tensorrt()
    build_engines(folder := shutil.copytree(DATA / "engine", tmp_path / "engine"))
    assert_as_before(load(folder, "tensorrt"))


def test_format_1_differs_only_in_its_manifest(tmp_path):
    path = shutil.copytree(DATA / "engine", tmp_path / "engine") / "manifest.json"
    manifest = json.loads(path.read_text()) | {"format_version": 1}
    del manifest["source"]["options"]
    path.write_text(json.dumps(manifest))
    assert_as_before(load(path.parent, "cpu"))
