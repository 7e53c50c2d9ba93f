"""`focus-export evaluate` and `tune` on tiny models."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from focus_calibration.evaluation.answerer import Job, Prompt
from focus_calibration.tuning.search import Search
from focus_export import reference
from focus_export.answerers import EngineAnswerer
from focus_export.bridge import attach
from focus_export.cli import main
from focus_export.language_model import LanguageModel
from focus_export.opening import source_of
from focus_export.variants import Variants
from focus_runtime import load
from focus_runtime.bundle import read_bundle
from focus_runtime.folder import open_folder
from focus_runtime.manifest import Recipe, read_manifest
from focus_runtime.masking import Masking
from tests.support.benchmarks import write_coco, write_lines
from tests.support.pictures import picture, relative_error

OBJECTS = [["dog"], ["bus", "person"], ["cow"], ["dog"]]
SHORT = "--max-new-tokens=4"


def saved(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.mark.parametrize("name", ["llava", "qwen2.5-vl", "internvl hf"])
def test_batched_answers_are_those_of_generate_one_by_one(exported, name):
    language, engine = LanguageModel(open_folder(exported(name))), load(exported(name))
    model, masking = language.model, engine.masking(ratio=0.9)
    model.generation_config.update(repetition_penalty=1.3, eos_token_id=list(range(0, 320, 25)))
    prompts = [Prompt("Is there a dog?", 70), Prompt("Is there an elephant?", 3), Prompt("Why", 9)]
    jobs = [
        Job(picture(220, 120), {None: prompts, masking: prompts}),
        Job(picture(60, 90, 1), {None: prompts[:1]}),
    ]
    replies = EngineAnswerer(engine, language).answer(jobs)
    assert replies[0].answers[None] != replies[0].answers[masking]
    split = EngineAnswerer(engine, language, batch=1).answer(jobs)
    assert [reply.answers for reply in split] == [reply.answers for reply in replies]

    bridge = attach(model, engine)
    for job, reply in zip(jobs, replies, strict=True):
        for method, asked in job.prompts.items():
            bridge.configure(ratio=0.9 if method else 0)
            for prompt, answer in zip(asked, reply.answers[method], strict=True):
                inputs = language.inputs(job.image, engine.prepare(job.image).grid, prompt)
                tokens = model.generate(**inputs, do_sample=False, max_new_tokens=prompt.max_tokens)
                new = tokens[0, inputs["input_ids"].shape[1] :]
                assert (
                    answer
                    == language.prompts.processor.decode(new, skip_special_tokens=True).strip()
                )


def test_a_long_answer_outgrows_the_cache_and_a_yes_or_no_ends_with_its_sentence(exported):
    language, engine = LanguageModel(open_folder(exported("llava"))), load(exported("llava"))
    tokenizer, model = language.prompts.processor.tokenizer, language.model
    letters = set(tokenizer.convert_tokens_to_ids(list("abcdefg.")))
    model.generation_config.update(
        suppress_tokens=sorted(set(range(320)) - letters), no_repeat_ngram_size=4
    )
    prompts = [Prompt("What?", 150), Prompt("What?", 150, one_sentence=True)]
    (reply,) = EngineAnswerer(engine, language).answer([Job(picture(), {None: prompts})])
    inputs = language.inputs(picture(), (1, 1), prompts[0])
    whole = tokenizer.decode(
        model.generate(**inputs, do_sample=False, max_new_tokens=150)[0, -150:]
    )
    assert reply.answers[None] == [whole, whole[: whole.index(".") + 1]]


@pytest.mark.parametrize("name", ["llava", "smolvlm", "qwen2.5-vl", "internvl"])
def test_variants_that_share_work_equal_the_plain_statement(exported, name):
    source = source_of(read_manifest(exported(name)), None)
    model, family = source.load().model, source.family
    inputs = family.inputs(source.image_processor()(images=[picture()], return_tensors="pt"))[0]
    recipes = [Recipe((1, 2), (3, 4), ratio) for ratio in (0.7, 0.3)]
    recipes += [Recipe((0, 0), (2, 3), 0.5, "topk"), Recipe((0, 2), (3, 3), 0.5, "value-mean")]
    plain, *found = Variants(family, model).encode(inputs, [None, *recipes])
    assert relative_error(plain, reference.encode_stock(family, model, inputs)) < 1e-5
    for recipe, ours in zip(recipes, found, strict=True):
        masked = reference.encode_masked(
            family, model, inputs, recipe, Masking(recipe.strategy, recipe.ratio)
        )
        assert relative_error(ours, masked.embeddings) < 1e-5 and not torch.allclose(ours, plain)


def test_chair_and_what_score_makes_of_its_files(command, exported):
    files = write_coco(OBJECTS, photos=True)
    Path("photos/3.png").write_bytes(b"")
    arguments = "evaluate", exported("llava"), "chair", *files, SHORT, "--ratio=0.95", "--json"
    status, out, err = command(main, *arguments)
    result, on, off = (
        json.loads(out),
        *(saved(f"chair-evaluation/{x}.jsonl") for x in ("on", "off")),
    )
    assert status == 1 and "3.png: it is empty" in err and "Answering: 100%" in err
    assert on != off and result["on"]["missing_ids"] == ["3"]
    assert Path("chair-evaluation/report.html").read_text().count("<img") == 6
    described = command(
        main,
        "describe",
        exported("llava"),
        "photos/0.png",
        SHORT,
        "--ratio=0.95",
        "--json",
        "--prompt",
        on[0]["question"],
    )
    answers = {entry["image"]: entry["answer"] for entry in on}
    assert json.loads(described[1])["masked"] == answers["0.png"]
    both = "--baseline=chair-evaluation/off.jsonl", "--answers=chair-evaluation/on.jsonl"
    scored = json.loads(command(main, "score", "chair", *files[:2], *both, "--json")[1])
    assert scored.items() <= result.items()
    assert "Resumed: 6 answers" in command(main, *arguments)[2]


@pytest.fixture
def decoder(command, exported):
    write_coco(OBJECTS, photos=True)
    return exported("mmada", max_pixels=128 * 128)


def test_pope_mme_and_amber(command, exported, decoder):
    for folder in ("mme/count", "mme/artwork/images", "mme/artwork/questions_answers_YN"):
        Path(folder).mkdir(parents=True)
    for number, (image, text) in enumerate(
        [("count", "count"), ("artwork/images", "artwork/questions_answers_YN")]
    ):
        shutil.copy(f"photos/{number}.png", f"mme/{image}/1.png")
        Path(f"mme/{text}/1.txt").write_text("Is it one?\tYes\nIs it two?\tNo\n")
    truths = [
        {"type": "generative", "truth": ["dog"], "hallu": []},
        {"type": "relation", "truth": "no"},
    ]
    write_lines("amber.json", [{"id": n, **truth} for n, truth in enumerate(truths)])
    write_lines("queries.json", [{"id": n, "image": "0.PNG", "query": f"{n}?"} for n in range(2)])
    Path("relation.json").write_text('{"dog": []}'), Path("safe_words.txt").touch()
    amber = ["--annotations=amber.json", "--questions=queries.json", "--lists-only"]
    runs = {
        "pope": (
            ["--images=photos", "--annotations=objects.json", "--max-images=1"],
            ["--questions=pope.out/questions.jsonl"],
        ),
        "mme": (["--questions=mme"], ["--questions=mme"]),
        "amber": (["--images=photos", *amber], amber),
    }
    assert command(main, "calibrate", decoder, "--images=photos", "--out=uvc.bundle")[0] == 0
    for name, (asking, scoring) in runs.items():
        for folder, method in (
            (exported("llava"), "--ratio=0.95"),
            (decoder, "--bundle=uvc.bundle"),
        ):
            status, out, err = command(
                main,
                "evaluate",
                folder,
                name,
                *asking,
                method,
                SHORT,
                f"--out={name}.out",
                "--json",
            )
            scored = command(
                main, "score", name, *scoring, f"--answers={name}.out/on.jsonl", "--json"
            )
            assert status == 0, err
            assert json.loads(scored[1]) == json.loads(out)["on"]
    engine = load(decoder, bundle="uvc.bundle")
    for arm, strength in (("on", None), ("off", 0)):
        expected = [
            engine.generate("photos/0.png", f"{n}?", length=4, strength=strength).text
            for n in range(2)
        ]
        assert [entry["answer"] for entry in saved(f"amber.out/{arm}.jsonl")] == expected
    assert saved("mme.out/on.jsonl") != saved("mme.out/off.jsonl")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llava", ["--ratio=0"], "hides no tokens"),
        ("llava", ["--strength=0"], "--strength is for a decoder"),
        ("llava", ["--prompt", "x" * 5000], "holds 4096"),
        ("llava", ["--out=photos"], "other files"),
        ("mmada", [], "nothing to compare"),
        ("mmada", ["--ratio=0.5"], "--ratio is for an encoder"),
        ("llada", [], "reads no images"),
    ],
)
def test_a_mistake_gets_a_message(command, exported, decoder, name, options, message):
    files = "--images=photos", "--annotations=objects.json", "--synonyms=synonyms.txt"
    folder = decoder if name == "mmada" else exported(name)
    status, out, err = command(main, "evaluate", folder, "chair", *files, *options)
    assert (status, out) == (1, "") and message in err


def test_tuning_random_weights_finds_nothing_and_a_winner_would_load(
    command, exported, decoder, monkeypatch
):
    files = "--images=photos", "--annotations=objects.json", "--out=tuned.bundle", SHORT, "--json"
    runs = {
        exported("llava"): ["--focus-layers", "3-4", "--ratios", "0.3", "0.8", "--strategies=topk"],
        decoder: ["--heads", "1", "2", "--strengths=7"],
    }
    for folder, choices in runs.items():
        status, out, _ = command(main, "tune", folder, *files, *choices)
        result = json.loads(out)
        assert status == 1 and "Nothing beats" in result["verdict"] and len(result["trials"]) == 2
        assert not Path("tuned.bundle").exists()
    monkeypatch.setattr(Search, "_is_promising", lambda *_: True)
    monkeypatch.setattr(Search, "is_confirmed", lambda *_: True)
    for folder, choices in runs.items():
        assert command(main, "tune", folder, *files, *choices)[0] == 0
        engine, bundle = load(folder, bundle="tuned.bundle"), read_bundle("tuned.bundle")
        assert engine.uvc.strength == 7 if bundle.uvc else engine.recipe.strategy == "topk"
