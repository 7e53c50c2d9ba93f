"""Read saved answers in the forms that the benchmarks' own tools use, and write our own."""

from collections.abc import Callable, Sequence
from pathlib import PureWindowsPath

import msgspec

from focus_calibration.coco import Annotations, Labelled
from focus_calibration.input_files import Record
from focus_calibration.scoring.benchmark import Answers, Benchmark, Question

ID_KEYS = ("question_id", "id")
QUESTION_KEYS = ("question", "prompt", "query")
ANSWER_KEYS = ("answer", "response", "caption", "text", "output", "prediction")


def match_answers(
    records: Sequence[Record], questions: Sequence[Question], key: str | None
) -> Answers:
    """By id; or else by image and question; or else in order, as POPE's own answers are."""
    with_id = {question.id: question for question in questions}
    with_text = {(_file(q.image), _plain(q.text)): q for q in questions}
    places = {id(record): n for n, record in enumerate(records)}

    def question_of(record: Record) -> Question:
        if record.has(*ID_KEYS):
            found = with_id.get(record.id(*ID_KEYS))
        elif record.has("image") and record.has(*QUESTION_KEYS):
            found = with_text.get(
                (_file(record.text("image")), _plain(record.text(*QUESTION_KEYS)))
            )
        elif len(records) == len(questions):
            found = questions[places[id(record)]]
        else:
            raise record.refusal(
                f"this answer has no 'question_id', and {len(records)} answers cannot be paired in "
                f"order with {len(questions)} questions."
            )
        if found is None:
            raise record.refusal("there is no such question. Are these the right questions?")
        # A prompt may have words around the question.
        if record.has(*QUESTION_KEYS) and _plain(found.text) not in _plain(
            record.text(*QUESTION_KEYS)
        ):
            raise record.refusal(
                f"this answers another question than {found.text!r}. Give each answer its "
                "'question_id', and the questions that were asked."
            )
        return found

    return _collect(records, question_of, key)


def match_captions(
    records: Sequence[Record], annotations: Annotations, key: str | None
) -> tuple[Answers, list[Labelled]]:
    """The captions by image id, and the images that they are of."""
    with_id = {image.id: image for image in annotations.images}
    with_name: dict[str, list[Labelled]] = {}
    for image in annotations.images:
        with_name.setdefault(_file(image.file_name), []).append(image)

    def question_of(record: Record) -> Question:
        if record.has("image", "file_name") and not record.has("image_id"):
            found = with_name.get(_file(record.text("image", "file_name")), [])
        else:
            found = [with_id[name]] if (name := record.id("image_id")) in with_id else []
        if len(found) != 1:
            raise record.refusal(f"{annotations.path} has {len(found) or 'no'} such images.")
        return Question(found[0].id, found[0].file_name, "")

    answers = _collect(records, question_of, key)
    return answers, [with_id[name] for name in answers]


def _collect(
    records: Sequence[Record], question_of: Callable[[Record], Question], key: str | None
) -> dict[str, str]:
    answers: dict[str, str] = {}
    lines: dict[str, int] = {}
    for record in records:
        question = question_of(record)
        text = _answer(record, question, key)
        if answers.setdefault(question.id, text) != text:
            raise record.refusal(
                f"line {lines[question.id]} has another answer to this. Remove one."
            )
        lines.setdefault(question.id, record.line)
    return answers


def _answer(record: Record, question: Question, key: str | None) -> str:
    """Tools differ in their key, and some keep the question or the label under another's."""
    keys = [key.casefold()] if key else ANSWER_KEYS
    texts = {k: record.get(str, k) if record.has(k) else "" for k in keys if k in record.fields}
    if not key and question.text and _plain(texts.get("text", "")) == _plain(question.text):
        del texts["text"]
    if not texts:
        raise record.refusal(f"this entry has no {keys[0]!r}. Name the answer's key with --key.")
    if len(texts) > 1:
        raise record.refusal(
            f"the answer may be {' or '.join(map(repr, texts))}. Name it with --key."
        )
    return next(iter(texts.values()))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _file(name: str) -> str:
    return PureWindowsPath(name).name.casefold()


def as_json_lines(benchmark: Benchmark, answers: Answers) -> bytes:
    """What `score` reads. A missing answer is null."""
    key = {"chair": "image_id", "amber": "id"}.get(benchmark.name, "question_id")
    return msgspec.json.Encoder().encode_lines(
        {key: q.id, "image": q.image, "question": q.text, "answer": answers.get(q.id)}
        for q in benchmark.questions
    )
