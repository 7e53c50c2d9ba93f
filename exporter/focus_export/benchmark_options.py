"""Each benchmark's files as options of `score` and `evaluate`, and the benchmark they make."""

import argparse
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from focus_calibration.coco import read_annotations
from focus_calibration.input_files import Record, by_id, read_records
from focus_calibration.scoring import chair, mme, pope_questions
from focus_calibration.scoring.amber import Amber
from focus_calibration.scoring.answer_files import match_answers, match_captions
from focus_calibration.scoring.benchmark import Answers, Benchmark, sample
from focus_calibration.scoring.pope import Pope, read_pope
from focus_runtime import FocusError
from focus_runtime.images import list_images

log = logging.getLogger(__name__)

PAPERS_IMAGES = 500
ABOUT = {
    "chair": "objects that a caption names and the image lacks",
    "pope": "is this object in the image?",
    "mme": "MME's perception tasks",
    "amber": "descriptions, and questions on existence, attributes and relations",
}
EXAMPLES = {
    "chair": "--annotations instances_val2014.json --synonyms synonyms.txt",
    "pope": "--questions coco_pope_random.json",
    "mme": "--questions MME_Benchmark_release_version/",
    "amber": "--annotations annotations.json --questions query_all.json",
}
Add = Callable[..., object]


@dataclass(frozen=True)
class Asked:
    benchmark: Benchmark
    images: Path
    extras: dict[str, bytes] = field(default_factory=dict)  # files to keep with the results


def add_files(command: argparse.ArgumentParser, name: str, *, asking: bool) -> None:
    """`asking` is for `evaluate`."""
    add = command.add_argument
    if name == "chair":
        add_chair_files(add, needs_synonyms=True, asking=asking)
    elif name == "pope":
        source = command.add_mutually_exclusive_group(required=True).add_argument
        source("--questions", type=Path, nargs="+", metavar="FILE", help="one for each split")
        if asking:
            source(
                "--annotations", type=Path, metavar="FILE", help="or make them from COCO's format"
            )
            add_splits(add)
    elif name == "mme":
        about = "the release's folder, or its tool's .txt files"
        add("--questions", type=Path, required=asking, metavar="DIR", help=about)
        add(
            "--tasks",
            nargs="+",
            type=str.casefold,
            choices=mme.TASKS,
            metavar="TASK",
            help=", ".join(mme.TASKS),
        )
    else:
        about = "such as query_all.json" + ("" if asking else "; shows which answers are missing")
        add("--questions", type=Path, required=asking, metavar="FILE", help=about)
        add("--annotations", type=Path, required=True, metavar="FILE", help="annotations.json")
        add("--relation", type=Path, metavar="FILE", help="default: relation.json beside those")
        add("--safe-words", type=Path, metavar="FILE", help="default: safe_words.txt beside those")
        add("--lists-only", action="store_true", help="judge descriptions without NLTK and spaCy")


def add_chair_files(add: Add, *, needs_synonyms: bool, asking: bool) -> None:
    add("--annotations", type=Path, required=True, metavar="FILE", help="objects, in COCO's format")
    add(
        "--synonyms",
        type=Path,
        required=needs_synonyms,
        metavar="FILE",
        help="CHAIR's synonyms.txt",
    )
    add("--captions", type=Path, metavar="FILE", help="COCO's, whose objects are present too")
    if asking:
        add("--prompt", default=chair.PROMPT, metavar="TEXT", help="default: %(default)s")


def add_splits(add: Add) -> None:
    splits = pope_questions.SPLITS
    add("--splits", nargs="+", choices=splits, metavar="SPLIT", help=f"default: {' '.join(splits)}")


def to_ask(arguments: argparse.Namespace) -> Asked:
    name, images = arguments.benchmark, arguments.images
    if name == "chair" or (name == "pope" and arguments.annotations):
        return _from_coco(arguments)
    found: Benchmark
    if name == "pope":
        if arguments.splits:
            raise FocusError("--splits goes with --annotations. Each question file is a split.")
        found = read_pope(arguments.questions)
    elif name == "mme":
        found, images = (
            mme.read_mme(arguments.questions, arguments.tasks)[0],
            images or arguments.questions,
        )
    else:
        queries = by_id(read_records(arguments.questions), "id")
        for query in queries.values():
            query.text("image"), query.text("query")  # which answers, in their place, may lack
        found = _amber(arguments, queries)
    chosen = sample((q.image for q in found.questions), arguments.max_images, arguments.seed)
    return Asked(found.only(chosen), images)


def _from_coco(arguments: argparse.Namespace) -> Asked:
    annotations, paths = read_annotations(arguments.annotations), list_images(arguments.images)
    found = {x.file_name: x for x in annotations.found_in(arguments.images, paths).values()}
    chosen = [
        found[x] for x in sample(found, arguments.max_images or PAPERS_IMAGES, arguments.seed)
    ]
    log.info("Using %d of the %d images in %s", len(chosen), len(paths), arguments.images)
    if arguments.benchmark == "chair":
        files = arguments.synonyms, arguments.captions
        return Asked(chair.Chair(annotations, chosen, *files, arguments.prompt), arguments.images)
    splits = arguments.splits or pope_questions.SPLITS
    questions = pope_questions.make_questions(annotations, chosen, splits, arguments.seed)
    return Asked(
        Pope(questions),
        arguments.images,
        {"questions.jsonl": pope_questions.as_json_lines(questions)},
    )


def to_score(
    arguments: argparse.Namespace, files: Sequence[Path]
) -> tuple[Benchmark, list[Answers]]:
    """Where there is no file of questions, they are those that any of `files` answers."""
    name, key = arguments.benchmark, arguments.key
    if name == "mme":
        return _mme_answers(arguments, files)
    saved = [read_records(path) for path in files]
    if name == "chair":
        annotations = read_annotations(arguments.annotations)
        matched = [match_captions(records, annotations, key) for records in saved]
        images = {image.id: image for _, some in matched for image in some}.values()
        scorer = chair.Chair(annotations, images, arguments.synonyms, arguments.captions)
        return scorer, [answers for answers, _ in matched]
    benchmark: Benchmark
    if name == "pope":
        benchmark = read_pope(arguments.questions)
    elif arguments.questions:
        benchmark = _amber(arguments, by_id(read_records(arguments.questions), "id"))
    else:
        benchmark = _amber(arguments, {x.id("id"): x for records in saved for x in records})
    return benchmark, [match_answers(records, benchmark.questions, key) for records in saved]


def _mme_answers(
    arguments: argparse.Namespace, files: Sequence[Path]
) -> tuple[Benchmark, list[Answers]]:
    def is_own(path: Path) -> bool:
        return path.is_dir() or path.suffix.casefold() == ".txt"

    if not (source := arguments.questions or next(filter(is_own, files), None)):
        raise FocusError("Answers in JSON need --questions, MME's folder.")
    benchmark = mme.read_mme(source, arguments.tasks)[0]
    everything = mme.read_mme(source)[0].questions  # as the answers may be of other tasks too
    return benchmark, [
        mme.read_mme(path)[1]
        if is_own(path)
        else match_answers(read_records(path), everything, arguments.key)
        for path in files
    ]


def _amber(arguments: argparse.Namespace, queries: dict[str, Record]) -> Amber:
    beside = arguments.annotations.with_name
    return Amber(
        by_id(read_records(arguments.annotations), "id"),
        queries,
        arguments.relation or beside("relation.json"),
        arguments.safe_words or beside("safe_words.txt"),
        lists_only=arguments.lists_only,
    )
