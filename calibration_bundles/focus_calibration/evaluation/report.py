"""One HTML file with the figures, and every image with its mask and both answers."""

import base64
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import jinja2
from PIL import Image

from focus_calibration.scoring.benchmark import Question, Span, by_image
from focus_calibration.scoring.scores import Comparison, Score
from focus_runtime import ImageError
from focus_runtime.images import read_image

BOX = (448, 280)


@dataclass(frozen=True)
class _Answer:
    pieces: list[tuple[str, bool]]  # text, and whether it is hallucinated
    note: str
    wrong: bool


def thumbnail(picture: Image.Image) -> bytes:
    small, stream = picture.copy(), io.BytesIO()
    small.thumbnail(BOX)
    small.save(stream, "JPEG", quality=70, comment=b"")  # a photo's own comment stays behind
    return stream.getvalue()


def render(
    comparison: Comparison,
    settings: Mapping[str, str],
    files: Mapping[str, Path],
    masks: Mapping[str, Path | None],
    failures: Mapping[str, str],
) -> str:
    benchmark = comparison.on.benchmark

    def card(image: str, questions: Sequence[Question]) -> dict[str, object]:
        rows = [
            (q, benchmark.expected(q), _answer(comparison.off, q), _answer(comparison.on, q))
            for q in questions
        ]
        mask = masks[image]
        return {
            "name": image,
            "photo": _photo(files.get(image)),
            "mask": _address(mask.read_bytes()) if mask and mask.exists() else None,
            "failure": failures.get(image),
            "rows": rows,
            "differs": any(off.wrong != on.wrong for *_, off, on in rows),
        }

    groups = by_image(benchmark.questions)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        cards = list(pool.map(card, groups, groups.values()))
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return pages.get_template("report.html").render(
        name=benchmark.name.upper(), comparison=comparison, settings=settings, cards=cards
    )


def _answer(score: Score, question: Question) -> _Answer:
    text, judged = score.answers.get(question.id, "").strip(), score.judged[question.id]
    notes = ["missing"] if not text else ["neither yes nor no"] * judged.unreadable
    notes += ["wrong"] * (judged.wrong and question.label is not None)
    return _Answer(list(_pieces(text, judged.hallucinated)), ", ".join(notes), judged.wrong)


def _pieces(text: str, spans: Sequence[Span]) -> Iterator[tuple[str, bool]]:
    done = 0
    for start, end in spans:
        yield from ((text[done:start], False), (text[start:end], True))
        done = end
    yield text[done:], False


def _photo(path: Path | None) -> str | None:
    try:
        return _address(thumbnail(read_image(path))) if path else None
    except ImageError:
        return None


def _address(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
