"""Time `evaluate` against the method as PyTorch hooks with transformers' own `generate`."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.common import export, parser, row
from benchmarks.contenders import Torch
from focus_calibration.coco import read_annotations
from focus_calibration.evaluation.encoder_answerer import BATCH
from focus_calibration.evaluation.evaluate import evaluate
from focus_calibration.evaluation.examiner import YES_NO_TOKENS
from focus_calibration.scoring.benchmark import Benchmark
from focus_calibration.scoring.chair import Chair
from focus_calibration.scoring.pope import Pope
from focus_calibration.scoring.pope_questions import SPLITS, make_questions
from focus_export.answerers import EngineAnswerer
from focus_export.language_model import LanguageModel
from focus_runtime import load
from focus_runtime.folder import open_folder
from focus_runtime.images import list_images, read_image

TOKENS = 160


@torch.inference_mode()
def with_hooks(
    hooks: Torch, language: LanguageModel, asked: list[tuple[Path, str]], batch: int, short: bool
) -> None:
    """Each image is encoded once for each arm, and each distinct question is asked once."""
    model, tokenizer, rows = language.model, language.prompts.processor.tokenizer, []
    for photo in dict.fromkeys(photo for photo, _ in asked):
        for seen in (hooks.unmasked(photo)[0], hooks.masked(photo)[0].embeddings):
            picture = read_image(photo)
            rows += [
                (language.prompts.ids(picture, (1, 1), text), seen)
                for x, text in asked
                if x == photo
            ]
    stops = [n for token, n in tokenizer.get_vocab().items() if short and "." in token]
    for start in range(0, len(rows), batch):
        ids, seen = zip(*rows[start : start + batch], strict=True)
        inputs = tokenizer.pad({"input_ids": ids}, padding_side="left", return_tensors="pt")
        embeddings = model.get_input_embeddings()(inputs["input_ids"])
        embeddings[inputs["input_ids"] == model.config.image_token_id] = torch.cat(seen)
        model.generate(
            **inputs,
            inputs_embeds=embeddings,
            do_sample=False,
            max_new_tokens=YES_NO_TOKENS if short else TOKENS,
            eos_token_id=[model.generation_config.eos_token_id, *stops],
            cache_implementation="static",
            disable_compile=True,
        )


def seconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def main() -> None:
    options = parser(__doc__, families=False)
    options.add_argument(
        "--annotations", type=Path, default="../shared/coco/annotations/instances_val2017.json"
    )
    arguments = options.parse_args()
    folder = open_folder(
        export("smolvlm", arguments.work, "--target", "cpu", "--max-tiles", "1")[0]
    )
    engine, language = load(folder), LanguageModel(folder)
    hooks = Torch(folder.manifest, language.model.dtype)
    listed = read_annotations(arguments.annotations)
    images = list(listed.found_in(arguments.photos, list_images(arguments.photos)).values())

    def ours(benchmark: Benchmark) -> float:
        model, tokens = (EngineAnswerer(engine, language), engine.masking()), TOKENS
        with tempfile.TemporaryDirectory() as out:
            limit = tokens if benchmark.name == "chair" else None
            return seconds(
                evaluate, benchmark, arguments.photos, lambda: model, Path(out), max_tokens=limit
            )

    def theirs(benchmark: Benchmark, batch: int) -> float:
        files = benchmark.files(arguments.photos)
        asked = list(dict.fromkeys((files[q.image], q.text) for q in benchmark.questions))
        return seconds(with_hooks, hooks, language, asked, batch, benchmark.name == "pope")

    row("Benchmark", "Images", "Ours, s", f"Hooks, batches of {BATCH}", "Hooks, one at a time")
    for count in (0, 2, 16):  # the first warms up
        chosen = images[count : 2 * count or 1]
        for benchmark in (
            Chair(listed, chosen, None),
            Pope(make_questions(listed, chosen, SPLITS, 0)),
        ):
            if count or benchmark.name == "pope":
                own = ours(benchmark)
                ratios = [f"{theirs(benchmark, batch) / own:.2f}" for batch in (BATCH, 1)]
                row(benchmark.name, count or "warm-up", f"{own:.1f}", *ratios)


if __name__ == "__main__":
    main()
