"""MME's perception tasks (Fu et al., 2023): two yes-or-no questions about each image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np

from focus_calibration.input_files import read_lines, refusal
from focus_calibration.scoring import yes_no
from focus_calibration.scoring.benchmark import (
    HIGHER,
    Benchmark,
    Counts,
    Judgement,
    Label,
    Metric,
    Question,
)
from focus_runtime import FocusError
from focus_runtime.images import list_images

TASKS = (
    *("existence", "count", "position", "color", "posters"),
    *("celebrity", "scene", "landmark", "artwork", "ocr"),
)


def _score(counts: Counts) -> np.ndarray:
    """Out of 200. A task with no images has no score, and so no total is drawn from it."""
    both = counts.share("right", "questions") + counts.share("all right", "images")
    return np.where(counts["images"], 100 * both, np.nan)


class Mme(Benchmark):
    name = "mme"

    def __init__(self, questions: Sequence[Question]) -> None:
        self.questions = questions

    def judge(self, question: Question, answer: str) -> Judgement:
        said = yes_no.opening(answer)
        return yes_no.judge(question, said, "yes", unreadable=said is None)

    def metrics(self) -> list[Metric]:
        tasks = sorted({question.task for question in self.questions}, key=TASKS.index)

        def total(counts: Counts) -> np.ndarray:
            return np.asarray(sum(_score(counts.of(task)) for task in tasks))

        metrics = [
            Metric(
                "score", f"score of {200 * len(tasks)}", HIGHER, total, is_rate=False, decides=True
            )
        ]
        for task in tasks:
            metrics += [
                Metric("score", "score", HIGHER, _score, task, is_rate=False),
                yes_no.metrics(task)[0],
                Metric(
                    "accuracy_plus",
                    "accuracy+",
                    HIGHER,
                    lambda c: c.share("all right", "images"),
                    task,
                ),
            ]
        return metrics

    def files(self, folder: Path) -> dict[str, Path]:
        """Tasks reuse file names, so an image has to be in its task's folder."""
        return {
            f"{task}/{path.stem}".casefold(): path
            for path in list_images(folder)
            for task in path.absolute().parts[-3:-1]
        }


@dataclass(frozen=True)
class _Line:
    path: Path
    number: int
    image: str
    question: str
    label: Label
    answer: str


def read_mme(source: Path, tasks: Sequence[str] | None = None) -> tuple[Mme, dict[str, str]]:
    """The questions, and any answers that stand beside them.

    `source` is the release, with a folder for each task, or its tool's files: `existence.txt`...
    """
    entries = sorted(source.iterdir()) if source.is_dir() else []
    lines: dict[tuple[str, str], list[_Line]] = {}
    for entry in [source] if source.stem.casefold() in TASKS else entries:
        task = entry.stem.casefold()
        if task in (tasks or TASKS) and (entry.is_dir() or entry.suffix.casefold() == ".txt"):
            for line in _lines(entry):
                lines.setdefault((task, line.image), []).append(line)
    found = {task for task, _ in lines}
    if lacking := set(tasks or ([] if found else TASKS[:1])) - found:
        raise FocusError(
            f"{source} has no folder or .txt file for the task {min(lacking)}. Give MME's release "
            "folder, or a folder of its tool's files."
        )
    questions, answers = [], {}
    for (task, image), pair in lines.items():
        if len(pair) != 2:
            fault = f"an image has two questions, and {image} has {len(pair)}."
            raise refusal(pair[-1].path, pair[-1].number, fault)
        for number, line in enumerate(sorted(pair, key=lambda x: x.question.casefold()), 1):
            name = f"{task}/{image}"
            questions.append(Question(f"{name}/{number}", name, line.question, line.label, task))
            answers[questions[-1].id] = line.answer
    return Mme(questions), answers


def _lines(entry: Path) -> Iterator[_Line]:
    in_release = entry.is_dir()  # where a file is named for its image
    files = (x for x in sorted(entry.rglob("*")) if x.suffix.casefold() == ".txt")
    for path in files if in_release else [entry]:
        for number, text in () if path.name.startswith(".") else read_lines(path):
            fields = [field.strip() for field in [path.name] * in_release + text.split("\t", 3)]
            label = yes_no.LABELS.get(fields[2].casefold()) if len(fields) > 2 else None
            if not label:
                first = "" if in_release else "the image, "
                raise refusal(
                    path, number, f"a line is {first}the question and Yes or No, parted by tabs."
                )
            image = PureWindowsPath(fields[0]).stem.casefold()
            yield _Line(path, number, image, fields[1], label, " ".join(fields[3:]))
