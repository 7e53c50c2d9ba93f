"""An engine in place of a transformers model's tower, and what is built on that."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from focus_export.attention_ratio import visual_attention_ratio
from focus_export.bridge import attach
from focus_export.cli import main
from focus_export.opening import source_of
from focus_runtime import FocusError, load
from tests.support import checkpoints
from tests.support.pictures import picture, relative_error

EXAMPLE = Path(__file__).parents[2] / "examples/contrastive_decoding.py"
TEXT = "USER: <image>\nWhat? ASSISTANT:"
GREEDY = {"do_sample": False, "max_new_tokens": 8}


def whole(folder, **options):
    options = {"dtype": torch.float32} | options
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)


@pytest.fixture
def llava(models):
    processor = transformers.AutoProcessor.from_pretrained(models["llava"])
    return (
        whole(models["llava"]),
        processor,
        processor(text=TEXT, images=[picture()], return_tensors="pt"),
    )


@pytest.mark.parametrize("name", ["llava", "smolvlm", "qwen2.5-vl", "internvl hf"])
def test_a_batch_with_beams_is_the_stock_models_at_ratio_0(models, exported, name):
    engine, model = load(exported(name)), whole(models[name])
    images = [picture(220, 120), picture(90, 100, 1)]
    processor = source_of(engine.manifest, None).image_processor()
    inputs = dict(
        processor(
            images=[[x] for x in images] if name == "smolvlm" else images, return_tensors="pt"
        )
    )
    inputs.pop("num_patches", None)
    results = engine.encode(images, ratio=0.9)
    rows = [torch.tensor([5, 260, *[259] * len(x.embeddings), 261, 6]) for x in results]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    inputs |= {"input_ids": ids, "attention_mask": (ids != 0).long()}
    inputs |= {"mm_token_type_ids": (ids == 259).int()} if name == "qwen2.5-vl" else {}
    stock, beams = model(**inputs).logits.detach(), model.generate(**inputs, **GREEDY, num_beams=3)

    bridge = attach(model, engine, ratio=0)
    assert torch.equal(model.generate(**inputs, **GREEDY, num_beams=3), beams)
    bridge.configure(ratio=0.9)
    outputs = model(**inputs, output_hidden_states=True)
    seen = outputs.hidden_states[0][ids == 259].detach()
    assert relative_error(seen.numpy(), np.concatenate([x.embeddings for x in results])) < 1e-5
    assert not torch.equal(model.generate(**inputs, **GREEDY, num_beams=3), beams)
    bridge.detach()
    assert torch.equal(model(**inputs).logits, stock)


def test_a_pipeline_in_half_precision(models, exported):
    pipe = transformers.pipeline(
        "image-text-to-text", model=str(models["llava"]), dtype=torch.bfloat16
    )
    engine, seen = load(exported("llava")), []
    attach(pipe.model, exported("llava"), ratio=0.9)
    pipe.model.get_decoder().register_forward_pre_hook(
        lambda _, __, named: seen.append(named["inputs_embeds"]), with_kwargs=True
    )
    assert pipe(picture(), TEXT, max_new_tokens=2)[0]["generated_text"].startswith(TEXT)
    expected = engine.encode(picture(), ratio=0.9).embeddings
    assert relative_error(seen[0][0, 7:71].float().numpy(), expected) < 0.01


def test_what_the_engine_would_get_wrong_is_refused(llava, exported, tmp_path):
    model, _, inputs = llava
    with pytest.raises(FocusError, match="not those that this folder"):
        attach(whole(checkpoints.write_llava(tmp_path / "other", seed=1)), exported("llava"))
    with pytest.raises(FocusError, match="AutoModelForImageTextToText"):
        attach(torch.nn.Linear(1, 1), exported("llava"))
    attach(model, exported("llava"))
    pixels = inputs["pixel_values"]
    for change, message in (
        ({"pixel_values": 3 * pixels}, "outside those of any image"),
        ({"pixel_values": pixels[..., 1:]}, "tiles of 112 px"),
        ({"vision_feature_layer": 1}, "fixed in the engine"),
    ):
        with pytest.raises(FocusError, match=message):
            model(**{**inputs, **change})


def test_the_attention_ratio_is_the_sum_over_image_tokens(llava, models, exported):
    model, _, inputs = llava
    eager = whole(models["llava"], attn_implementation="eager")
    attach(model, exported("llava")), attach(eager, exported("llava"))
    found = visual_attention_ratio(model, inputs, max_new_tokens=4)
    ids = torch.cat([inputs["input_ids"][0], found.tokens[:-1]])
    maps = eager(
        input_ids=ids[None], pixel_values=inputs["pixel_values"], output_attentions=True
    ).attentions
    expected = torch.cat(maps)[:, :, -4:, ids == 259].sum(dim=-1).permute(2, 0, 1).detach()
    assert found.ratio.shape == (4, 3, 4) and np.allclose(found.ratio, expected, atol=1e-5)
    assert model.get_decoder().config._attn_implementation == "sdpa"


@pytest.mark.parametrize("name", ["llava", "qwen2.5-vl"])
def test_the_attention_command_draws_its_map(command, exported, name):
    arguments = "attention", exported(name), "a.png", "b.png", "--max-new-tokens=3", "--ratio=0.9"
    status, out, _ = command(main, *arguments, "--out=map.png", "--json")
    found = json.loads(out)
    assert status == 0 and 0 < found["off"] != found["on"] < 1 and found["interval"] is None
    assert Image.open("map.png").width == 1920
    assert "one of the images" in command(main, *arguments, "--out=a.png")[2]


def test_contrastive_decoding_follows_its_formula(llava, exported):
    example, (model, _, inputs) = runpy.run_path(EXAMPLE), llava
    attach(model, exported("llava")).clips = True
    torch.manual_seed(0)
    noisy = {**inputs, "pixel_values": example["with_noise"](inputs["pixel_values"], 999)}
    tokens = model.generate(
        **inputs, **GREEDY, logits_processor=[example["Contrast"](model, noisy, 5)]
    )
    assert not torch.equal(tokens, model.generate(**inputs, **GREEDY))
    clean, spoiled = (
        model(input_ids=tokens[:, :-1], pixel_values=x["pixel_values"]).logits[0, -8:]
        for x in (inputs, noisy)
    )
    plausible = clean.softmax(1) >= 0.1 * clean.softmax(1).amax(1, keepdim=True)
    assert torch.equal(
        torch.where(plausible, 6 * clean - 5 * spoiled, -torch.inf).argmax(1), tokens[0, -8:]
    )


def test_the_example_with_no_contrast_gives_describes_answer(
    command, exported, monkeypatch, capsys
):
    options = [str(exported("llava")), "a.png", "--max-new-tokens=6"]
    expected = json.loads(command(main, "describe", *options, "--json")[1])["masked"]
    monkeypatch.setattr(sys, "argv", ["example", *options, "--alpha=0"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert capsys.readouterr().out == f"{expected}\n"
