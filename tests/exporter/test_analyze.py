"""`focus-export analyze`, on tiny checkpoints whose attention is sharp in chosen layers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from focus_calibration.phases import concentration
from focus_export.cli import main
from focus_runtime.bundle import read_bundle
from focus_runtime.manifest import Recipe, read_manifest
from tests.support import checkpoints
from tests.support.source_model import source_results

SHARP = range(4, 7)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    scales = {f"layers.{n}.self_attn.q_proj.weight": 2 if n in SHARP else 0.1 for n in range(10)}
    vision = checkpoints.TINY_CLIP | {"num_hidden_layers": 10}
    return checkpoints.write_llava(tmp_path_factory.mktemp("planted") / "m", vision, scales=scales)


def test_from_another_depth_to_a_bundle_that_export_accepts(planted, command):
    export = ["llava", "--model", planted, "--out", "engine"]
    status, _, err = command(main, *export)
    assert status == 1 and "this one has 10. Run `focus-export analyze llava" in err

    Path("broken.jpg").write_text("not an image")
    status, out, err = command(main, "analyze", *export[:3], "--images", ".", "--json")
    found = json.loads(out)
    assert (status, found["images"]) == (0, 2) and "broken.jpg" in err
    assert found["phases"]["focus"] == [4, 6] and found["phases"]["rediffusion"] == [7, 8]
    assert all(Image.open(found[kind]).width > 500 for kind in ("plot", "attention"))
    assert read_bundle("llava.bundle").concentration == tuple(found["concentration"])

    tower = transformers.AutoModel.from_pretrained(
        planted, dtype=torch.float32, attn_implementation="eager"
    ).vision_tower
    processor = transformers.AutoImageProcessor.from_pretrained(planted, backend="pil")
    pixels = processor([Image.open(n) for n in ("a.png", "b.png")], return_tensors="pt")
    attentions = torch.stack(tower(**pixels, output_attentions=True).attentions[:9], 1).detach()
    expected = np.mean([concentration(x.numpy()) for x in attentions[..., 0, 1:]], axis=0)
    assert found["concentration"] == pytest.approx(expected, rel=1e-4)

    assert command(main, *export, "--bundle", "llava.bundle")[0] == 0
    assert read_manifest(Path("engine")).recipe == Recipe((2, 3), (4, 6), 0.6)


def test_it_says_when_there_is_no_phase_and_measures_within_windows(models, command, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "focus_export.analyze.concentration", lambda x: seen.append(x) or concentration(x)
    )
    arguments = [
        "qwen2.5-vl",
        "--model",
        models["qwen2.5-vl"],
        "--images",
        ".",
        "--out",
        "q.bundle",
    ]
    status, out, _ = command(main, "analyze", *arguments, "--max-images", 1, "--show", "b.png")
    assert status == 1 and "no clear focus phase" in out
    assert sorted(path.name for path in Path().glob("*q.*")) == [
        "q.bundle.attention.png",
        "q.bundle.curve.png",
    ]
    layers = ["--source-layers", "1-2", "--focus-layers", "3-4"]
    assert command(main, *arguments[:3], *layers, "--out", "engine", "--no-verify")[0] == 0
    (importance,) = source_results(Path("engine").absolute(), Image.open("a.png")).importance
    assert seen[0][1:3].mean(axis=(0, 1)) * len(importance) == pytest.approx(importance, rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--images", "absent"], "not a folder with images"),
        (["--images", ".", "--out", "a.png"], "is not a sound bundle"),
        (["--images", ".", "--ratio", "2"], "from 0 to 1"),
        (["--images", ".", "--max-pixels", "9999"], "--max-pixels does not apply"),
        (["--images", ".", "--mean", "0.5"], "--mean does not go with llava"),
    ],
)
def test_a_mistake_gets_one_message(planted, command, arguments, message):
    status, out, err = command(main, "analyze", "llava", "--model", planted, *arguments)
    assert (status, out) == (1, "") and message in err and err.count("\n") == 1
    assert sorted(path.name for path in Path().iterdir()) == ["a.png", "b.png"]
