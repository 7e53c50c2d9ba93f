"""POPE (Li et al., 2023): is this object in the image?"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from focus_calibration.input_files import by_id, read_records
from focus_calibration.scoring import yes_no
from focus_calibration.scoring.benchmark import (
    NEITHER,
    Benchmark,
    Judgement,
    Label,
    Metric,
    Question,
)
from focus_runtime import FocusError

NEGATIONS = {"no", "not"}


class Pope(Benchmark):
    name = "pope"

    def __init__(self, questions: Sequence[Question]) -> None:
        self.questions = questions

    def judge(self, question: Question, answer: str) -> Judgement:
        """POPE reads the first sentence, and takes it for a yes unless it has a negation."""
        words = set(yes_no.WORD.findall(answer.partition(".")[0].casefold()))
        said: Label = "no" if words & NEGATIONS else "yes"
        says_yes = bool(words) and said == "yes"
        if not words:  # the wrong one, so that silence costs precision as well as recall
            said = "no" if question.label == "yes" else "yes"
        unclear = words.isdisjoint({"yes", *NEGATIONS})
        judged = yes_no.judge(question, said, "yes", unreadable=unclear)
        return replace(judged, counts={**judged.counts, "yes": says_yes})

    def metrics(self) -> list[Metric]:
        splits = sorted({question.task for question in self.questions})
        return [
            metric
            for task in ["", *(splits if len(splits) > 1 else [])]
            for metric in (
                *yes_no.metrics(task),
                Metric(
                    "yes_ratio", "yes ratio", NEITHER, lambda c: c.share("yes", "questions"), task
                ),
            )
        ]


def read_pope(paths: Sequence[Path]) -> Pope:
    """Each of several files is a split, named for the file, and its ids start with that name."""
    if len({path.stem.casefold() for path in paths}) < len(paths):
        raise FocusError(
            "Each question file is a split, named for the file. Give each its own name."
        )
    questions = []
    for path in paths:
        name = path.stem.casefold() if len(paths) > 1 else ""
        for number, record in by_id(read_records(path), "question_id", "id").items():
            split = record.text("split").casefold() if record.has("split") else name
            questions.append(
                Question(
                    f"{name}/{number}" if name else number,
                    record.text("image"),
                    record.text("text", "question"),
                    yes_no.label_of(record, "label", "answer"),
                    split,
                )
            )
    return Pope(questions)
