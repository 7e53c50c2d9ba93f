"""`focus-export score` and `questions`, which need no model."""

import argparse
from pathlib import Path
from typing import Any

from focus_calibration.coco import read_annotations
from focus_calibration.scoring import pope_questions
from focus_calibration.scoring.benchmark import sample
from focus_calibration.scoring.scores import Comparison, Score
from focus_export import benchmark_options
from focus_runtime import FocusError, commands
from focus_runtime.decoding.display import printable
from focus_runtime.files import replacing
from focus_runtime.images import list_images


def score(arguments: argparse.Namespace) -> None:
    files = [path for path in (arguments.baseline, arguments.answers) if path]
    benchmark, answers = benchmark_options.to_score(arguments, files)
    result = (
        Comparison.of(benchmark, *answers) if arguments.baseline else Score.of(benchmark, *answers)
    )
    commands.report(arguments, result.data(), printable(str(result)))


def questions(arguments: argparse.Namespace) -> None:
    out, annotations = arguments.out, read_annotations(arguments.annotations)
    if out.exists():
        raise FocusError(f"{out} exists, and answers may go by its ids. Give --out a new name.")
    listed = annotations.images
    if arguments.images:
        listed = [*annotations.found_in(arguments.images, list_images(arguments.images)).values()]
    images = {image.file_name: image for image in listed}
    chosen = [images[name] for name in sample(images, arguments.max_images, arguments.seed)]
    made = pope_questions.make_questions(
        annotations, chosen, arguments.splits or pope_questions.SPLITS, arguments.seed
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial:
        partial.write_bytes(pope_questions.as_json_lines(made))
    data = {"questions": len(made), "images": len({question.image for question in made})}
    commands.report(
        arguments,
        data,
        "Wrote {questions} questions on {images} images to ".format(**data) + str(out),
    )


def add_commands(group: Any) -> None:
    about = "score saved answers to a hallucination benchmark"
    example = "focus-export score pope --questions coco_pope_random.json --answers answers.jsonl"
    benchmarks = commands.add_group(group, "score", about, example).add_subparsers(
        required=True, dest="benchmark", metavar="BENCHMARK"
    )
    for name, about in benchmark_options.ABOUT.items():
        example = f"focus-export score {name} {benchmark_options.EXAMPLES[name]} --answers on.jsonl"
        command = commands.add_command(benchmarks, name, score, about, example)
        benchmark_options.add_files(command, name, asking=False)
        add = command.add_argument
        about = "JSON or JSON Lines" + ", or a folder of MME's result files" * (name == "mme")
        add("--answers", type=Path, required=True, metavar="FILE", help=about)
        add("--baseline", type=Path, metavar="FILE", help="the unmodified model's, to compare with")
        add("--key", metavar="NAME", help="of the answer in each entry, if there is doubt")

    about = "make POPE's questions from annotations in COCO's format"
    example = "focus-export questions --annotations instances_val2017.json --out pope.jsonl"
    add = commands.add_command(group, "questions", questions, about, example).add_argument
    add("--annotations", type=Path, required=True, metavar="FILE")
    add("--out", type=Path, required=True, metavar="FILE")
    add("--images", type=Path, metavar="DIR", help="ask only about these")
    benchmark_options.add_splits(add)
    most = benchmark_options.PAPERS_IMAGES
    add(
        "--max-images",
        type=commands.positive,
        default=most,
        metavar="N",
        help="default: %(default)s",
    )
    add("--seed", type=commands.whole, default=0, metavar="N", help="default: 0")
