"""The manual's commands and programs, as they stand there, on tiny models under the real names."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from focus_calibration import recipes
from focus_calibration.evaluation.decoder_answerer import DecoderAnswerer
from focus_calibration.evaluation.encoder_answerer import EncoderAnswerer
from focus_calibration.phases import Phases
from focus_export import cli as exporter
from focus_runtime import cli as runtime
from focus_runtime.bench import measuring
from focus_runtime.bundle import write_bundle
from focus_runtime.manifest import read_manifest
from tests.support import foreign
from tests.support.benchmarks import SYNONYMS, coco, write_lines
from tests.support.checkpoints import TINY_LAYERS
from tests.support.cpp_host import BUILT, ROOT
from tests.support.decoders import random_bundle

MAINS = {"focus-export": exporter.main, "focus-run": runtime.main}
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
WITH_PROGRAMS = ("README.md", "transformers.md")
# These pages have tests of their own, for what they need first: a new family's file, and a server.
ELSEWHERE = ("adding-a-family.md", "vllm.md")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    ours = (*MAINS, "focus-encode", "focus-generate")
    return [shlex.split(line, comments=True) for line in lines if line.startswith(ours)]


@pytest.fixture
def checkpoints(command, models, decoder_models, monkeypatch):
    """A folder that is named as a hub id is taken for it."""
    for name, folder in {
        "llava-hf/llava-1.5-7b-hf": models["llava"],
        "llava-hf/llava-1.5-13b-hf": models["llava"],
        "Qwen/Qwen2.5-VL-7B-Instruct": models["qwen2.5-vl"],
        "OpenGVLab/InternVL2_5-26B": models["internvl"],
        "HuggingFaceTB/SmolVLM-256M-Instruct": models["smolvlm"],
        "Gen-Verse/MMaDA-8B-MixCoT": decoder_models["mmada"]["model"],
        "showlab/magvitv2": decoder_models["mmada"]["image_tokenizer"],
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(folder)
    for family, built_in in recipes.RECIPES.items():
        monkeypatch.setitem(
            recipes.RECIPES, family, recipes.BuiltIn(6, replace(built_in.recipe, **TINY_LAYERS))
        )
    # Random weights have no focus phase, and a tiny model would be timed for long.
    monkeypatch.setattr(
        "focus_export.analyze.find_phases", lambda _: Phases((0, 0), (1, 2), None, (0, 0))
    )
    monkeypatch.setattr("focus_runtime.backends.openvino.cpu_has_bf16", lambda: False)
    monkeypatch.setattr("focus_calibration.tuning.candidates.RATIOS", ())
    monkeypatch.setattr(EncoderAnswerer, "description_tokens", 8)
    monkeypatch.setattr(DecoderAnswerer, "description_tokens", 4)
    for name, value in {"USUAL_RUNS": 3, "LEAST_SECONDS": 0, "LIST_SECONDS": 0}.items():
        monkeypatch.setattr(measuring, name, value)
    # The published 1,024 codes would take most of the time.
    monkeypatch.setattr("focus_export.families.mmada.Mmada.max_pixels", 128 * 128)


@pytest.fixture
def files(command, exported, calibration_photos):
    """What the pages take a reader to have."""
    shutil.copytree(exported("llava"), "engine")
    shutil.copytree(exported("mmada", max_pixels=128 * 128), "mmada")
    write_bundle("uvc.bundle", random_bundle(manifest := read_manifest(Path("mmada"))))
    shutil.copytree(calibration_photos, "photos")
    for name in ("photo.jpg", "other.jpg"):
        shutil.copy("a.png", name)
    tasks = [f"MME_Benchmark/{task}" for task in ("existence", "count", "position", "color")]
    for folder in ("train2017", "val2014", "val2017", "amber", *tasks):
        Path(folder).mkdir(parents=True)
        for number in range(2):
            shutil.copy(f"photos/{number}.png", folder)
        Path(f"instances_{Path(folder).name}.json").write_text(json.dumps(coco([["dog"], ["cow"]])))
    layers, heads, size = manifest.shapes.shift
    for seed, name in enumerate(("clean", "global", "instance")):
        np.save(name, np.random.default_rng(seed).random((8, layers, heads * size), np.float32))
    captions = [{"image_id": number, "caption": "A dog."} for number in range(2)]
    Path("captions_val2014.json").write_text(json.dumps({"annotations": captions}))
    write_lines("captions.jsonl", captions)
    Path("synonyms.txt").write_text(SYNONYMS)
    for folder in tasks:
        Path(folder, "0.txt").write_text("One?\tYes\nTwo?\tNo\n")
    asked = {"id": 1, "image": "0.png"}
    for split in ("random", "popular", "adversarial"):
        write_lines(f"coco_pope_{split}.json", [asked | {"text": "A dog?", "label": "yes"}])
    write_lines("answers.jsonl", [{"id": 1, "answer": "Yes"}])
    write_lines("query_all.json", [asked | {"query": "A dog?"}])
    write_lines("annotations.json", [{"id": 1, "type": "relation", "truth": "no"}])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) and page not in ELSEWHERE]
)
def test_a_pages_commands_run_in_order(checkpoints, files, command, page):
    if page == "onnx.md":
        foreign.saved(foreign.dinov2(), Path("vit"))
    for program, *arguments in commands(page):
        if program not in MAINS:
            if not (path := BUILT / "prefix/bin" / program).exists():
                pytest.skip("the C++ library is not built: run scripts/build-cpp")
            subprocess.run([path, *arguments], check=True)
            continue
        if "build" in arguments or "tensorrt" in arguments:
            pytest.importorskip("tensorrt_rtx")
        if "--heads" in arguments:  # the tiny decoder has four
            arguments[arguments.index("--heads") + 1] = "4"
        status, out, err = command(MAINS[program], *arguments)
        is_finding = "Nothing beats" in out or (
            arguments[0] == "bench" and "--baseline" in arguments and out
        )
        assert status == 0 or is_finding, (arguments, out, err)
    for program in blocks(page, "python") if page in WITH_PROGRAMS else ():
        exec(program, {})


def test_every_commands_help_has_an_example_that_it_accepts(capsys, monkeypatch):
    def helps(program, *words):
        with pytest.raises(SystemExit):
            MAINS[program]([*words, "--help"])
        text = capsys.readouterr().out
        yield from [text] * bool(words)
        for name in re.findall(r"^    ([a-z][\w.-]*)\s", text, re.M):
            yield from helps(program, *words, *["engine/"] * (words == ("evaluate",)), name)

    texts = [text for program in MAINS for text in helps(program)]
    monkeypatch.setattr("focus_runtime.commands.run", lambda parser, argv: parser.parse_args(argv))
    assert len(texts) >= 30
    for text in texts:
        program, *arguments = shlex.split(text.split("\nexample:\n")[1])
        assert MAINS[program](arguments).run


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
