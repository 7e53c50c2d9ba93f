"""What POPE, MME and AMBER share: questions whose answer is yes or no."""

import re

from focus_calibration.input_files import Record
from focus_calibration.scoring.benchmark import (
    HIGHER,
    Judgement,
    Label,
    Metric,
    Question,
    fraction,
)

WORD = re.compile(r"[^\W_]+")
LABELS: dict[str, Label] = {"yes": "yes", "no": "no"}
OPENINGS = LABELS | dict.fromkeys(("not", "none", "nope", "nothing", "nobody"), LABELS["no"])


def label_of(record: Record, *keys: str) -> Label:
    text = record.text(*keys)
    if label := LABELS.get(text.casefold()):
        return label
    raise record.refusal(f"the label is yes or no, not {text!r}.")


def opening(answer: str) -> Label | None:
    """By the whole first word, so that "Eyes" is no yes and "Snowboard" no no."""
    word = WORD.search(answer.casefold())
    return OPENINGS.get(word[0]) if word else None


def judge(
    question: Question, said: Label | None, positive: Label, *, unreadable: bool
) -> Judgement:
    right = said == question.label
    counts = {
        "questions": 1,
        "right": right,
        "positive": question.label == positive,
        "said positive": said == positive,
        "found": right and said == positive,
    }
    return Judgement(counts, not right, unreadable=unreadable)


def metrics(task: str = "") -> list[Metric]:
    return [
        Metric(
            "accuracy",
            "accuracy",
            HIGHER,
            lambda c: c.share("right", "questions"),
            task,
            decides=not task,
        ),
        Metric("precision", "precision", HIGHER, lambda c: c.share("found", "said positive"), task),
        Metric("recall", "recall", HIGHER, lambda c: c.share("found", "positive"), task),
        Metric(
            "f1",
            "F1",
            HIGHER,
            lambda c: fraction(2 * c["found"], c["positive"] + c["said positive"]),
            task,
        ),
    ]
