"""Compare the method on and off on one benchmark, and write the answers, figures and report."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from focus_calibration.evaluation.answerer import Answerer, Method
from focus_calibration.evaluation.examiner import Examiner
from focus_calibration.evaluation.journal import open_journal
from focus_calibration.evaluation.report import render
from focus_calibration.scoring.answer_files import as_json_lines
from focus_calibration.scoring.benchmark import Benchmark, by_image
from focus_calibration.scoring.scores import Comparison
from focus_runtime import FocusError
from focus_runtime.files import replacing

log = logging.getLogger(__name__)

JOURNAL, REPORT = "journal.jsonl", "report.html"


@dataclass(frozen=True)
class Evaluation:
    comparison: Comparison
    settings: dict[str, str]
    failures: list[str]  # images that could not be used
    report: Path

    def data(self) -> dict[str, Any]:
        failures = list(map(_valid, self.failures))
        settings = {name: _valid(value) for name, value in self.settings.items()}
        return self.comparison.data() | {"settings": settings, "failures": failures}

    def __str__(self) -> str:
        return f"{self.comparison}\nThe report is {self.report}"


def evaluate(
    benchmark: Benchmark,
    images: Path,
    open_model: Callable[[], tuple[Answerer[Method], Method]],
    out: Path,
    *,
    max_tokens: int | None = None,
    suffix: str = "",
    extras: Mapping[str, bytes] | None = None,
) -> Evaluation:
    """Run again, it asks only what is new. `extras` are further files for `out`."""
    groups, files = by_image(benchmark.questions), benchmark.files(images)
    if not files.keys() & groups.keys():
        raise FocusError(
            f"{images} has none of the benchmark's images, such as {next(iter(groups))}. Give "
            "--images their folder."
        )
    _check_output(out)
    answerer, method = open_model()
    out.mkdir(parents=True, exist_ok=True)
    with open_journal(out / JOURNAL) as journal:
        log.info("Answers go to %s, so the same command carries on after an interruption", out)
        examiner = Examiner(
            answerer, journal, files, max_tokens=max_tokens, suffix=suffix, masks=out / "masks"
        )
        examiner.ask(groups, [None, method])
        if examiner.reused:
            log.info("Resumed: %d answers were there already", len(examiner.reused))
        if len(examiner.failures) == len(groups):
            raise FocusError(f"None of the images in {images} can be used.")
        off, on = (examiner.answers(benchmark.questions, each) for each in (None, method))
        comparison = Comparison.of(benchmark, off, on)
        settings = {"model": answerer.description, "method": answerer.name(method)}
        settings |= {"most tokens": str(max_tokens)} if max_tokens else {}
        settings |= {"after each question": suffix} if suffix else {}
        result = Evaluation(comparison, settings, list(examiner.failures.values()), out / REPORT)
        masks = {image: examiner.mask(image, method) for image in groups}
        page = render(comparison, settings, files, masks, examiner.failures)
        written = {
            **(extras or {}),
            "off.jsonl": as_json_lines(benchmark, off),
            "on.jsonl": as_json_lines(benchmark, on),
            "result.json": msgspec.json.format(msgspec.json.encode(result.data())) + b"\n",
            REPORT: page.encode(errors="replace"),
        }
        with ExitStack() as stack:  # none replaces an earlier one until all are written
            for name, data in written.items():
                stack.enter_context(replacing(out / name)).write_bytes(data)
    return result


def _check_output(out: Path) -> None:
    if out.is_file():
        raise FocusError(f"{out} is a file. Give --out a new folder.")
    if not (out / JOURNAL).exists() and any(not x.name.startswith(".") for x in out.glob("*")):
        raise FocusError(
            f"{out} holds other files than an evaluation's, so it was left as it is. Give --out a "
            "new or empty folder."
        )


def _valid(text: str) -> str:
    """A path may hold bytes that are not UTF-8."""
    return text.encode(errors="replace").decode()
