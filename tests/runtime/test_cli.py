"""`focus-run`."""

import json
from pathlib import Path

import numpy as np
import pytest
import tomllib
from PIL import Image

from focus_runtime import load
from focus_runtime.cli import main


@pytest.fixture
def run(command):
    return lambda *arguments: command(main, *arguments)


def test_encode_writes_the_python_result(run, exported, family):
    folder = exported(family)
    status, out, err = run(
        "encode", folder, "a.png", "--out", "new/a.npz", "--ratio", 0.5, "--json"
    )
    expected = load(folder).encode("a.png", ratio=0.5)
    saved = np.load("new/a.npz")
    assert status == 0 and "Running on" in err
    assert np.array_equal(saved["embeddings"], expected.embeddings)
    assert np.array_equal(saved["keep"], expected.keep)
    assert tuple(saved["grid"]) == expected.grid and saved["image"] == "a.png"
    assert json.loads(out)["images"][0]["kept"] == expected.keep.sum()


def test_the_picture_dims_exactly_the_hidden_patches(run, exported, family):
    engine = load(exported(family))
    run("encode", exported(family), "a.png", "--out", "a.npz", "--picture", "mask.png")
    shapes, tiles = engine.manifest.shapes, engine.prepare("a.png")
    side, (rows, columns) = shapes.tile_size, tiles.grid
    last = rows * columns - 1
    drawn = np.asarray(Image.open("mask.png"))[-side:, (columns - 1) * side : columns * side]
    unchanged = (drawn == tiles.pixels[last]).reshape(8, side // 8, 8, -1).all(axis=(1, 3))
    assert np.array_equal(unchanged.ravel(), np.load("a.npz")["keep"][last, shapes.has_cls :])


def test_a_batch_keeps_the_good_results_and_fails(run, exported):
    Path("text.jpg").write_text("hello")
    images = ["a.png", "text.jpg", "b.png"]
    status, _, err = run(
        "encode", exported("llava"), *images, "--out", "o.npz", "--picture", "m.png"
    )
    saved = np.load("o.npz")
    assert status == 1 and "text.jpg" in err
    assert "embeddings_1" not in saved and saved["image_2"] == "b.png"
    assert np.array_equal(saved["embeddings_2"], load(exported("llava")).encode("b.png").embeddings)
    assert sorted(map(str, Path().glob("m*.png"))) == ["m_0.png", "m_2.png"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.jpg --out old.npz", "absent.jpg"),
        ("a.png --out old.npz --ratio 60", "from 0 to 1"),
        ("a.png --out old.npz --backend cuda", "No NVIDIA GPU"),
        ("a.png --out old.npz --picture a.png", "one of the images"),
        ("a.png --out b.png", "must be a .npz"),
    ],
)
def test_a_mistake_destroys_nothing(run, exported, arguments, message):
    Path("old.npz").write_text("earlier result")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = run("encode", exported("llava"), *arguments.split())
    assert (status, out) == (1, "") and message in err
    assert before == {path: path.read_bytes() for path in Path().iterdir()}


def test_build_then_inspect(run, copied, family):
    pytest.importorskip("tensorrt_rtx")
    folder = copied(family)
    assert "engines        none" in run("inspect", folder)[1]
    assert run("build", folder)[0] == 0
    assert "TensorRT-RTX" in run("inspect", folder)[1]
    manifest = json.loads(run("inspect", folder, "--json")[1])
    assert (manifest["family"], manifest["recipe"]["focus_layers"]) == (family, [3, 4])
    assert all((folder / name).stat().st_size > 100_000 for name in manifest["builds"][0]["stages"])


def test_the_exporter_installs_all_that_the_runtime_needs():
    root = Path(__file__).parents[2]
    whole, runtime = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (root, root / "runtime")
    )
    needed = {x for x in runtime["dependencies"] if "python_version < '3.11'" not in x}
    assert needed <= set(whole["dependencies"])
    assert runtime["version"] == whole["version"]
