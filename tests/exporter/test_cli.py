"""`focus-export`: export, verify and describe."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from msgspec.structs import replace
from PIL import Image

from focus_export import expectations
from focus_export.cli import main
from focus_export.prompts import Prompts
from focus_runtime.folder import write_manifest
from focus_runtime.manifest import read_manifest
from focus_runtime.preprocessing import Stretch
from tests.support import checkpoints
from tests.support.pictures import picture

LAYERS = ["--source-layers", "1-2", "--focus-layers", "3-4"]


@pytest.fixture
def run(command):
    return lambda *arguments: command(main, *arguments)


def test_export_verifies_by_default_and_replaces_its_own_folder(run, models, copied, tmp_path):
    folder = copied("llava")
    options = ["--model", models["smolvlm"], *LAYERS, "--max-tiles", 5, "--images", tmp_path]
    status, out, _ = run("smolvlm", "--out", folder, *options, "--json")
    result = json.loads(out)
    assert status == 0 and result["verification"]["passed"]
    assert result["verification"]["images"] == 3  # the drawn one, a.png and b.png
    assert (read_manifest(folder).family, read_manifest(folder).most_tiles) == ("smolvlm", 5)
    assert run("verify", folder)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "engine"], "this one has 6"),
        (["--out", "engine", *LAYERS[:3], "3-5"], "within 0-4"),
        (["--out", "engine", *LAYERS, "--ratio", "60"], "from 0 to 1"),
        (["--out", "engine", *LAYERS, "--images", "absent"], "not a folder with images"),
        (["--out", "engine", *LAYERS, "--model", "./absent"], "not a folder"),
        (["--out", "engine", *LAYERS, "--model", "."], "has no config.json"),
        (["--out", "a.png", *LAYERS], "is a file"),
        (["--out", ".", *LAYERS], "a folder inside it"),
    ],
)
def test_a_mistake_gets_one_message(run, models, tmp_path, arguments, message):
    status, out, err = run("llava", "--model", models["llava"], *arguments)
    assert (status, out) == (1, "") and message in err and err.count("\n") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "b.png"]


def test_verify_reports_every_tile(run, exported, family):
    status, out, _ = run("verify", exported(family), "a.png", "b.png", "--json")
    report = json.loads(out)
    assert (status, report["tiles"]) == (0, {"llava": 2, "smolvlm": 26}[family])
    assert (report["agreement"], report["pixel_error"], report["tied_tiles"]) == (1, 0, 0)
    assert 0 < report["masked"]["relative_error"] <= 1e-4


def test_verify_passes_a_blank_image(run, exported, family):
    Image.new("RGB", (50, 50)).save("black.png")
    assert run("verify", exported(family), "black.png")[0] == 0


@pytest.mark.parametrize("fault", ["pixels", "selection", "one mask"])
def test_verify_fails_on_each_kind_of_fault(run, copied, monkeypatch, fault):
    manifest = read_manifest(folder := copied("llava"))
    if fault == "pixels":
        preprocessing = replace(manifest.preprocessing, steps=(Stretch(112),))
        write_manifest(folder, replace(manifest, preprocessing=preprocessing))
    elif fault == "selection":
        monkeypatch.setattr("focus_export.reference.select", lambda q, _, k: q.topk(k).indices)
    else:
        write_manifest(
            folder, replace(manifest, recipe=replace(manifest.recipe, focus_layers=(3, 3)))
        )
    status, out, _ = run("verify", folder, "a.png", "--json")
    assert status == 1 and json.loads(out)["failures"][0] == fault


def test_the_source_may_move_but_not_change(run, models, exported, tmp_path):
    moved = shutil.copytree(models["llava"], tmp_path / "moved")
    assert run("verify", exported("llava"), "--model", moved)[0] == 0
    other = checkpoints.add_llava_tokenizer(checkpoints.write_llava(tmp_path / "other", seed=1))
    for arguments in (["verify", exported("llava")], ["describe", exported("llava"), "a.png"]):
        status, _, err = run(*arguments, "--model", other)
        assert status == 1 and "not those that this folder was exported from" in err


def test_describe_without_masking_is_transformers_own_answer(run, models, exported):
    arguments = ["a.png", "--prompt", "What is it?", "--max-new-tokens", 12, "--ratio", 0.95]
    status, out, _ = run("describe", exported("llava"), *arguments, "--json")
    processor = transformers.AutoProcessor.from_pretrained(models["llava"])
    inputs = processor(
        text="USER: <image>\nWhat is it? ASSISTANT:", images=[picture()], return_tensors="pt"
    )
    assert (
        Prompts(processor).ids(picture(), (1, 1), "What is it?") == inputs["input_ids"][0].tolist()
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        models["llava"], dtype=torch.float32
    )
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0]
    expected = processor.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    answers = json.loads(out)
    assert status == 0 and answers["unmasked"] == expected.strip() != answers["masked"]


def test_a_prompt_that_spells_a_special_token_stays_text(models):
    processor = transformers.AutoProcessor.from_pretrained(models["llava"])
    prompt = "Is <image> or </s> in {{ this }}?"
    ids = Prompts(processor).ids(picture(), (1, 1), prompt)
    assert ids.count(processor.image_token_id) == 64 and processor.tokenizer.eos_token_id not in ids
    assert prompt in processor.decode(ids, skip_special_tokens=True)


def test_describe_refuses_what_it_cannot_do(run, exported):
    bare = checkpoints.write_smolvlm(Path("bare"))
    assert "has no tokenizer" in run("describe", exported("smolvlm"), "a.png", "--model", bare)[2]
    assert "holds 4096" in run("describe", exported("llava"), "a.png", "--prompt", "x" * 5000)[2]


@pytest.mark.parametrize("side", [224, "112", 112.5])
def test_an_image_processor_that_does_not_fit_is_refused(run, side):
    path = checkpoints.write_llava(Path("model")) / "preprocessor_config.json"
    sizes = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
    checkpoints.write_json(path, json.loads(path.read_text()) | sizes)
    status, _, err = run("llava", "--model", "model", "--out", "engine", *LAYERS)
    assert status == 1 and "112 px tiles" in err


@pytest.mark.parametrize("std", [[0.5, 0, 0.5], [0.5, None, 0.5], ["n/a"] * 3, [0.5, 0.5]])
def test_a_normalisation_that_is_no_number_is_refused(run, std):
    path = checkpoints.write_llava(Path("model")) / "preprocessor_config.json"
    checkpoints.write_json(path, json.loads(path.read_text()) | {"image_std": std})
    status, _, err = run("llava", "--model", "model", "--out", "engine", *LAYERS)
    assert status == 1 and "no usable image_mean, image_std" in err


def test_a_selection_that_hangs_on_rounding_is_reported_and_not_judged(run, exported, monkeypatch):
    monkeypatch.setitem(expectations.ROUNDING, "full", 0.5)
    status, out, _ = run("verify", exported("llava"), "a.png")
    assert status == 0 and "1 tiles of near-ties are not judged" in out
