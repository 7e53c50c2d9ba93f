"""A benchmark's figures for one set of answers, or for two with a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from focus_calibration.scoring.benchmark import (
    Answers,
    Benchmark,
    Counts,
    Judgement,
    Metric,
    count_by_image,
    judge_all,
)
from focus_calibration.scoring.intervals import CONFIDENCE, interval, subsample_sums

Outcome = Literal["better", "worse", "trade", "no measurable difference"]
OPENINGS: dict[Outcome, str] = {
    "better": "The method helps.",
    "worse": "The method does harm.",
    "trade": "The method is a trade.",
    "no measurable difference": "The method makes no measurable difference.",
}
SHOWN = 5
ROUNDING = 1e-9


@dataclass(frozen=True)
class Score:
    benchmark: Benchmark
    answers: Answers
    judged: Mapping[str, Judgement]
    values: list[tuple[Metric, float]]

    @classmethod
    def of(cls, benchmark: Benchmark, answers: Answers) -> "Score":
        judged = judge_all(benchmark, answers)
        counts = count_by_image(benchmark.questions, judged)
        total = Counts(counts.columns, counts.sums[0].sum(axis=0))
        return cls(benchmark, answers, judged, [(m, float(m(total))) for m in benchmark.metrics()])

    def __getitem__(self, metric: Metric) -> float:
        return next(value for each, value in self.values if each is metric)

    @property
    def missing(self) -> list[str]:
        return sorted(
            (x for x in self.judged if not self.answers.get(x, "").strip()), key=_in_order
        )

    @property
    def unreadable(self) -> list[str]:
        unclear = {name for name, judged in self.judged.items() if judged.unreadable}
        return sorted(unclear - set(self.missing), key=_in_order)

    def remarks(self) -> list[str]:
        kinds = {"missing": self.missing, "neither yes nor no": self.unreadable}
        return [
            f"{len(ids)} of {len(self.judged)} answers are {kind}: {', '.join(ids[:SHOWN])}"
            + (", ..." if len(ids) > SHOWN else "")
            for kind, ids in kinds.items()
            if ids
        ]

    def data(self) -> dict[str, Any]:
        return {
            "benchmark": self.benchmark.name,
            "questions": len(self.judged),
            **_nested(self.values),
            "missing": len(self.missing),
            "unreadable": len(self.unreadable),
            "missing_ids": self.missing,
            "unreadable_ids": self.unreadable,
        }

    def __str__(self) -> str:
        rows = [[title(metric), shown(metric, value)] for metric, value in self.values]
        return "\n".join([columns([["questions", str(len(self.judged))], *rows]), *self.remarks()])


@dataclass(frozen=True)
class Change:
    metric: Metric
    off: float
    on: float
    interval: tuple[float, float] | None

    @property
    def sign(self) -> int:
        """0 unless the whole interval lies on one side."""
        low, high = self.interval or (0, 0)
        return (low > ROUNDING) - (high < -ROUNDING)

    @property
    def gain(self) -> int:
        return self.sign * self.metric.better

    def cells(self) -> list[str]:
        metric = self.metric
        ends = (shown(metric, end, "+") for end in self.interval or ())
        return [
            title(metric),
            shown(metric, self.off),
            shown(metric, self.on),
            shown(metric, self.on - self.off, "+"),
            " to ".join(ends) or "too few images",
            {1: "better", -1: "worse", 0: ""}[self.gain],
        ]

    def __str__(self) -> str:
        name, off, on, _, ends, _ = self.cells()
        verb = {1: "rises", -1: "falls", 0: "goes"}[self.sign]
        chance = "" if self.sign else ", which may be chance"
        return f"{name[0].upper()}{name[1:]} {verb} from {off} to {on} ({ends}){chance}."


@dataclass(frozen=True)
class Comparison:
    HEADINGS = ("", "off", "on", "change", f"{CONFIDENCE:.0%} interval", "")

    off: Score
    on: Score
    images: int
    changes: list[Change]

    @classmethod
    def of(cls, benchmark: Benchmark, off: Answers, on: Answers) -> "Comparison":
        """An image's questions go together, so it is images that are resampled."""
        scores = Score.of(benchmark, off), Score.of(benchmark, on)
        counts = count_by_image(benchmark.questions, *(score.judged for score in scores))
        halves = Counts(counts.columns, subsample_sums(counts.sums))
        changes = []
        for (metric, before), (_, after) in zip(*(x.values for x in scores), strict=True):
            drawn = metric(halves)
            changes.append(Change(metric, before, after, interval(drawn[1] - drawn[0])))
        return cls(*scores, counts.sums.shape[1], changes)

    def __getitem__(self, metric: Metric) -> Change:
        return next(change for change in self.changes if change.metric is metric)

    @property
    def outcome(self) -> Outcome:
        gains = {change.gain for change in self.changes if change.metric.decides}
        if 1 in gains:
            return "trade" if -1 in gains else "better"
        return "worse" if -1 in gains else "no measurable difference"

    @property
    def verdict(self) -> str:
        reasons = (str(change) for change in self.changes if change.metric.decides)
        return " ".join([OPENINGS[self.outcome], *reasons])

    def remarks(self) -> list[str]:
        arms = {"Off": self.off, "On": self.on}
        return [f"{name}: {remark}" for name, score in arms.items() for remark in score.remarks()]

    def data(self) -> dict[str, Any]:
        changes = [
            (x.metric, {"change": x.on - x.off, "interval": x.interval}) for x in self.changes
        ]
        return {
            "benchmark": self.on.benchmark.name,
            "images": self.images,
            "outcome": self.outcome,
            "verdict": self.verdict,
            "off": self.off.data(),
            "on": self.on.data(),
            "changes": _nested(changes),
        }

    def __str__(self) -> str:
        size = f"{self.images} images, {len(self.on.judged)} questions"
        table = columns([self.HEADINGS, *(change.cells() for change in self.changes)])
        return "\n".join([size, table, *self.remarks(), self.verdict])


def title(metric: Metric) -> str:
    return f"{metric.task} {metric.title}".strip()


def shown(metric: Metric, value: float, sign: str = "") -> str:
    """Rates are in percent, as the papers give them."""
    return f"{round(value * (100 if metric.is_rate else 1), 1) + 0.0:{sign}.1f}"


def columns(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _nested(values: Sequence[tuple[Metric, Any]]) -> dict[str, Any]:
    tasks: dict[str, dict[str, Any]] = {"": {}}
    for metric, value in values:
        tasks.setdefault(metric.task, {})[metric.name] = value
    return tasks.pop("") | ({"tasks": tasks} if tasks else {})


def _in_order(name: str) -> tuple[int, str]:
    return len(name), name
