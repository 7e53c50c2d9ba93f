"""AMBER (Wang et al., 2023): descriptions, and questions on existence, attributes and relations."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from focus_calibration.input_files import Record, read_document, read_lines
from focus_calibration.scoring import yes_no
from focus_calibration.scoring.amber_language import Language, ListsOnly
from focus_calibration.scoring.benchmark import (
    HIGHER,
    LOWER,
    Benchmark,
    Judgement,
    Metric,
    Question,
)
from focus_runtime import FocusError

GENERATIVE = "generative"
TASKS = {
    "generative": GENERATIVE,
    "discriminative-hallucination": "existence",
    "discriminative-attribute-state": "attribute/state",
    "discriminative-attribute-number": "attribute/number",
    "discriminative-attribute-action": "attribute/action",
    "discriminative-relation": "relation",
    "relation": "relation",
}
METRICS = [
    Metric("chair", "CHAIR", LOWER, lambda c: c.share("hallucinated", "mentions"), decides=True),
    Metric("cover", "Cover", HIGHER, lambda c: c.share("covered", "present"), decides=True),
    Metric("hal", "Hal", LOWER, lambda c: c.share("faulty", "descriptions")),
    Metric("cog", "Cog", LOWER, lambda c: c.share("imagined", "likely")),
]


class Amber(Benchmark):
    name = "amber"

    def __init__(
        self,
        annotations: dict[str, Record],
        queries: dict[str, Record],
        relation: Path,
        safe_words: Path,
        *,
        lists_only: bool = False,
    ) -> None:
        """`queries` are what is asked. Saved answers may stand for them, as only ids are needed."""
        self.questions = [_question(name, query, annotations) for name, query in queries.items()]
        described = [annotations[q.id] for q in self.questions if q.task == GENERATIVE]
        if not described:
            return
        if lacking := [path for path in (relation, safe_words) if not path.is_file()]:
            raise FocusError(
                f"There is no {lacking[0]}, and descriptions need AMBER's word lists. Give "
                "--relation and --safe-words."
            )
        related = read_document(relation, dict[str, list[str]], "AMBER's relation.json")
        self._related = {word.casefold(): _lower(others) for word, others in related.items()}
        self._safe = set(_lower([text for _, text in read_lines(safe_words)]))
        self._objects = {record.id("id"): self._listed(record, relation) for record in described}
        self._language = ListsOnly(self._words) if lists_only else Language()

    @cached_property
    def _words(self) -> set[str]:
        return set(self._related).union(*self._related.values())

    def _listed(self, record: Record, relation: Path) -> tuple[list[str], list[str]]:
        """The objects that are present, and those that are likely to be imagined."""
        truth, likely = (_lower(record.get(list[str], key)) for key in ("truth", "hallu"))
        if unknown := {*truth, *likely} - self._related.keys():
            raise record.refusal(f"{relation} has no entry for {min(unknown)!r}.")
        return truth, likely

    def judge(self, question: Question, answer: str) -> Judgement:
        if question.label:
            said = yes_no.opening(answer)
            return yes_no.judge(question, said, "no", unreadable=said is None)
        objects = self._objects[question.id]
        true_names, likely_names = map(self._names, objects)
        nouns = [noun for noun in self._language.nouns(answer) if noun[0] in self._words]
        covered, imagined, absent = set(), set(), []
        for noun, span in nouns:
            if noun in self._safe:
                continue
            if (exact := _first(true_names, noun)) is not None:
                covered.add(exact)
                continue
            imagined |= {_first(likely_names, noun), self._first_alike(likely_names, noun)}
            if (alike := self._first_alike(true_names, noun)) is not None:
                covered.add(alike)
            else:
                absent.append(span)
        counts = {
            "descriptions": 1,
            "faulty": bool(absent),
            "mentions": len(nouns),
            "hallucinated": len(absent),
            "present": len(objects[0]),
            "covered": len(covered),
            "likely": len(objects[1]),
            "imagined": len(imagined - {None}),
        }
        return Judgement(counts, bool(absent), absent)

    def _names(self, objects: Sequence[str]) -> list[tuple[str, int]]:
        """Each word, with the number of its object. AMBER tries the related words first."""
        related = [(word, n) for n, name in enumerate(objects) for word in self._related[name]]
        return related + [(name, n) for n, name in enumerate(objects)]

    def _first_alike(self, names: Sequence[tuple[str, int]], noun: str) -> int | None:
        return next((n for word, n in names if self._language.alike(noun, word)), None)

    def metrics(self) -> list[Metric]:
        tasks = {question.task for question in self.questions}
        asked = sorted(
            {part for task in tasks - {GENERATIVE} for part in (task, task.split("/")[0])}
        )
        metrics = [metric for task in ["", *asked] for metric in yes_no.metrics(task)]
        return METRICS * (GENERATIVE in tasks) + (metrics if asked else [])

    def expected(self, question: Question) -> str:
        return question.label or ", ".join(self._objects[question.id][0])


def _question(name: str, query: Record, annotations: dict[str, Record]) -> Question:
    if (record := annotations.get(name)) is None:
        raise query.refusal(f"the annotations have no id {name}.")
    if (task := TASKS.get(record.text("type").casefold())) is None:
        raise record.refusal(f"AMBER has no type {record.text('type')!r}.")
    label = None if task == GENERATIVE else yes_no.label_of(record, "truth")
    image = query.text("image") if query.has("image") else name
    return Question(name, image, query.text("query") if query.has("query") else "", label, task)


def _first(names: Sequence[tuple[str, int]], noun: str) -> int | None:
    return next((n for word, n in names if word == noun), None)


def _lower(words: Sequence[str]) -> list[str]:
    return [word.strip().casefold() for word in words]
