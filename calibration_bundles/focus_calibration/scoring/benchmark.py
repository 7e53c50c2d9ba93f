"""What a benchmark is: questions, a way to judge an answer, and figures made of the counts."""

import copy
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np

from focus_calibration.coco import locate
from focus_runtime.images import list_images

Label = Literal["yes", "no"]
Span = tuple[int, int]
Answers = Mapping[str, str]  # by question id. One that is absent or blank is missing.
LOWER, NEITHER, HIGHER = -1, 0, 1  # which way a figure is better


@dataclass(frozen=True)
class Question:
    id: str
    image: str  # as the benchmark names it
    text: str
    label: Label | None = None  # None asks for a description
    task: str = ""  # "attribute/state" is a part of "attribute"


@dataclass(frozen=True)
class Judgement:
    counts: Mapping[str, float]
    wrong: bool
    hallucinated: Sequence[Span] = ()
    unreadable: bool = False


@dataclass(frozen=True)
class Counts:
    """Sums over images. With several rows, each is of another subset of the images."""

    columns: Sequence[tuple[str, str]]  # task and name
    sums: np.ndarray  # [..., columns]
    task: str = ""

    def __getitem__(self, name: str) -> np.ndarray:
        part = f"{self.task}/" if self.task else ""
        chosen = [each == name and f"{task}/".startswith(part) for task, each in self.columns]
        return np.asarray(self.sums[..., chosen].sum(axis=-1))

    def of(self, task: str) -> "Counts":
        return Counts(self.columns, self.sums, task)

    def share(self, part: str, whole: str) -> np.ndarray:
        return fraction(self[part], self[whole])


@dataclass(frozen=True)
class Metric:
    name: str
    title: str
    better: int
    formula: Callable[[Counts], np.ndarray]
    task: str = ""
    is_rate: bool = True
    decides: bool = False  # the verdict

    def __call__(self, counts: Counts) -> np.ndarray:
        return self.formula(counts.of(self.task))


class Benchmark(ABC):
    name: str
    questions: Sequence[Question]

    @abstractmethod
    def judge(self, question: Question, answer: str) -> Judgement:
        """A missing answer is the empty string."""

    @abstractmethod
    def metrics(self) -> list[Metric]: ...

    def expected(self, question: Question) -> str:
        """The truth, for people to read."""
        return question.label or ""

    def only(self, images: Iterable[str]) -> Self:
        part, chosen = copy.copy(self), set(images)
        part.questions = [question for question in self.questions if question.image in chosen]
        return part

    def files(self, folder: Path) -> dict[str, Path]:
        """The images that `folder` has."""
        return locate(list(by_image(self.questions)), folder, list_images(folder))


def by_image(questions: Iterable[Question]) -> dict[str, list[Question]]:
    groups = defaultdict(list)
    for question in questions:
        groups[question.image].append(question)
    return dict(sorted(groups.items(), key=lambda group: group[0].casefold()))


def judge_all(benchmark: Benchmark, answers: Answers) -> dict[str, Judgement]:
    return {q.id: benchmark.judge(q, answers.get(q.id, "").strip()) for q in benchmark.questions}


def count_by_image(questions: Iterable[Question], *arms: Mapping[str, Judgement]) -> Counts:
    """`sums` is `[arms, images, columns]`."""
    groups = by_image(questions).values()
    tallies = [[_tally(group, arm) for group in groups] for arm in arms]
    columns = sorted({key for arm in tallies for tally in arm for key in tally})
    table = [[[tally[key] for key in columns] for tally in arm] for arm in tallies]
    return Counts(columns, np.array(table, float))


def _tally(group: Sequence[Question], judged: Mapping[str, Judgement]) -> Counter[tuple[str, str]]:
    tally: Counter[tuple[str, str]] = Counter()
    for question in group:
        tally.update({(question.task, name): n for name, n in judged[question.id].counts.items()})
    for task in {question.task for question in group}:
        tally[task, "images"] = 1
        tally[task, "all right"] = not any(judged[q.id].wrong for q in group if q.task == task)
    return tally


def fraction(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """0 of 0 is 0."""
    return np.asarray(part / np.where(whole, whole, 1))


def sample(names: Iterable[str], most: int | None, seed: int) -> list[str]:
    """In random order, so that a smaller sample is the start of a larger one."""
    listed = sorted(set(names), key=str.casefold)
    return [listed[n] for n in np.random.default_rng(seed).permutation(len(listed))[:most]]
