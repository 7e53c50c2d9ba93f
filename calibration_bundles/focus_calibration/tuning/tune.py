"""Tune on half of a set of annotated images, confirm on the other half, and write a bundle."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from focus_calibration.coco import read_annotations
from focus_calibration.evaluation.answerer import Answerer, Method
from focus_calibration.evaluation.examiner import Examiner
from focus_calibration.evaluation.journal import open_journal
from focus_calibration.outputs import check_bundle_output, file_name
from focus_calibration.scoring.benchmark import sample
from focus_calibration.scoring.chair import CHAIR_S, PROMPT, RECALL, Chair
from focus_calibration.scoring.scores import Comparison, columns, shown
from focus_calibration.tuning.search import FIRST_IMAGES, Search, Trial
from focus_runtime import FocusError
from focus_runtime.bundle import Bundle, write_bundle
from focus_runtime.images import list_images

log = logging.getLogger(__name__)

MINUTES, MAX_RECALL_LOSS = 30.0, 0.03
FEWEST_TO_CONFIRM = 6
SHOWN = 10

Data = dict[str, str | int]


@dataclass(frozen=True)
class Tuning:
    candidates: int  # that there were to try
    trials: list[Trial]
    best: str | None
    confirmation: Comparison | None
    bundle: str | None  # None if nothing beat the unmodified model
    verdict: str

    def data(self) -> dict[str, Any]:
        return vars(self) | {"confirmation": self.confirmation and self.confirmation.data()}

    def __str__(self) -> str:
        rows = [
            [
                x.name,
                str(x.images),
                *(shown(CHAIR_S, y, "+") for y in (x.chair_s, x.chair_i, x.recall)),
            ]
            for x in self.trials[:SHOWN]
        ]
        title = f"{len(self.trials)} of {self.candidates} candidates, best first"
        parts = (
            [columns([[title, "images", "CHAIR_S", "CHAIR_I", "recall"], *rows])] if rows else []
        )
        if self.confirmation:
            parts.append(f"{self.best}, on held-out images:\n{self.confirmation}")
        return "\n\n".join([*parts, self.verdict])


@dataclass(frozen=True)
class Tunable(Generic[Method]):
    answerer: Answerer[Method]
    candidates: Sequence[Method]
    bundle: Callable[[Method, Data], Bundle]


class Tuner:
    """Everything that can be refused is refused here, before a model is loaded."""

    def __init__(
        self,
        images: Path,
        annotations: Path,
        out: Path,
        *,
        synonyms: Path | None = None,
        captions: Path | None = None,
        prompt: str = PROMPT,
        minutes: float = MINUTES,
        max_recall_loss: float = MAX_RECALL_LOSS,
        max_new_tokens: int | None = None,
        seed: int = 0,
    ) -> None:
        if not 0 < minutes < math.inf:
            raise FocusError(f"--minutes is a number above 0, not {minutes}.")
        if not 0 <= max_recall_loss <= 1:
            raise FocusError(
                f"--max-recall-loss is from 0 to 1, such as 0.03, not {max_recall_loss}."
            )
        self.out, self.seed, self.deadline = out, seed, time.monotonic() + 60 * minutes
        self.journal = out.with_name(f"{out.name}.answers.jsonl")
        self._bound, self._max_tokens = max_recall_loss, max_new_tokens
        listed = read_annotations(annotations)
        found = listed.found_in(images, list_images(images))
        if len(found) < 2:
            raise FocusError("Tuning needs 2 annotated images, and a sound result some hundreds.")
        self._chair = Chair(listed, found.values(), synonyms, captions, prompt)
        self._files = {image.file_name: path for path, image in found.items()}
        order = sample(self._files, None, seed)
        self._images, self._held_out = order[::2], order[1::2]
        self.searched = {self._files[name]: found[self._files[name]] for name in self._images}
        self._data: Data = {
            "folder": file_name(images),
            "annotations": file_name(annotations),
            "seed": seed,
        }
        check_bundle_output(out)
        if not synonyms:
            log.warning(
                "With no --synonyms, only the categories' own names count: a man is no person."
            )
        if len(self._held_out) < FEWEST_TO_CONFIRM:
            log.warning("%d held-out images are too few to confirm anything.", len(self._held_out))

    def run(self, tunable: Tunable[Method]) -> Tuning:
        with open_journal(self.journal) as journal:
            log.info(
                "Answers go to %s, so the same command carries on after an interruption",
                journal.path,
            )
            examiner = Examiner(tunable.answerer, journal, self._files, max_tokens=self._max_tokens)
            search = Search(examiner, self._chair, self.deadline, self._bound)
            found = search.run(tunable.candidates, self._images, self._held_out)
            if examiner.failures.keys() >= set(self._images):
                raise FocusError("None of the images can be used.")
            best, held, written = found.best, found.confirmation, None
            name = None if best is None else tunable.answerer.name(best)
            if best is not None and held and search.is_confirmed(held):
                write_bundle(
                    self.out, tunable.bundle(best, self._data | _evidence(found.trials, held))
                )
                written = str(self.out)
        verdict = self._verdict(found.trials, name, held, written)
        return Tuning(len(tunable.candidates), found.trials, name, held, written, verdict)

    def _verdict(
        self,
        trials: Sequence[Trial],
        best: str | None,
        held: Comparison | None,
        written: str | None,
    ) -> str:
        if written:
            return f"This beats the unmodified model: {best}. Wrote {written}"
        bound = f"{100 * self._bound:g} points of recall"
        tried = trials[0].images if trials else 0
        if tried < min(FIRST_IMAGES, len(self._images)) or (best and not held):
            reason = "The time ran out. Give more --minutes."
        elif held is None:
            reason = f"No finalist lowers CHAIR_S and loses at most {bound}."
        elif held[CHAIR_S].gain > 0:
            reason = f"On held-out images the best loses more than {bound}."
        else:
            reason = f"The best does not lower CHAIR_S measurably on {held.images} held-out images."
        return f"Nothing beats the unmodified model, so no bundle was written. {reason}"


def _evidence(trials: Sequence[Trial], held: Comparison) -> Data:
    changes = {
        f"held-out {x.metric.title}": "{1} to {2} ({4})".format(*x.cells())
        for x in (held[CHAIR_S], held[RECALL])
    }
    return {
        "tuned among": len(trials),
        "tuned on": trials[0].images,
        "held out": held.images,
        **changes,
    }
