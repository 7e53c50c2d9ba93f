"""Successive halving within a time budget, and a test of the winner on images that it never saw."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic

from focus_calibration.evaluation.answerer import Method
from focus_calibration.evaluation.examiner import Examiner
from focus_calibration.scoring.benchmark import by_image
from focus_calibration.scoring.chair import CHAIR_I, CHAIR_S, RECALL, Chair
from focus_calibration.scoring.scores import ROUNDING, Comparison, Score

log = logging.getLogger(__name__)

PILOT_IMAGES, PILOT_CANDIDATES = 8, 3  # which show how long a caption takes
FIRST_IMAGES = 16  # the fewest that a candidate is dropped on
FINALISTS = 3  # so that one is likely to be within the bound
CONFIRMING = 0.35  # the most of the budget that is set aside
SLACK = 1.3  # two captions of an image share less work than many
PENALTY = 4  # points of CHAIR_S that a point of recall beyond the bound outweighs


@dataclass(frozen=True)
class Trial:
    """A candidate's changes from the unmodified model, on the last images that it was tried on."""

    name: str
    images: int
    chair_s: float
    chair_i: float
    recall: float


@dataclass(frozen=True)
class Found(Generic[Method]):
    trials: list[Trial] = field(default_factory=list)  # the best first
    best: Method | None = None  # on the search's images, and within the bound
    confirmation: Comparison | None = None


class Search(Generic[Method]):
    def __init__(
        self, examiner: Examiner[Method], chair: Chair, deadline: float, max_recall_loss: float
    ) -> None:
        """`deadline` is by `time.monotonic`."""
        self._examiner, self._chair, self._groups = examiner, chair, by_image(chair.questions)
        self._deadline, self._bound = deadline, max_recall_loss + ROUNDING

    def run(
        self, candidates: Sequence[Method], images: Sequence[str], held_out: Sequence[str]
    ) -> Found[Method]:
        pilot = self._ask(images[:PILOT_IMAGES], candidates[:PILOT_CANDIDATES], "Timing")
        reserve = min(2 * SLACK * self._cost * len(held_out), CONFIRMING * max(self._left, 0))
        paid = len(pilot) * (min(len(candidates), PILOT_CANDIDATES) + 1)
        count, seen = plan(len(candidates), len(images), (self._left - reserve) / self._cost + paid)
        log.info(
            "A caption takes %.2f s, so %d of %d candidates are tried",
            self._cost,
            count,
            len(candidates),
        )
        live = list(candidates[:count])
        trials: dict[Method, Trial] = {}
        for number, (kept, most) in enumerate(rounds(count, seen, len(images)), 1):
            live = live[:kept]
            reached = self._ask(images[:most], live, f"Round {number}, {kept} candidates", reserve)
            if len(reached) > (trials[live[0]].images if trials else 0):
                trials |= self._trials(reached, live)
                live.sort(key=lambda method: self._rank(trials[method]))
        ranked = sorted(trials, key=lambda x: (-trials[x].images, self._rank(trials[x])))
        best = next((x for x in ranked if x in live and self._is_promising(trials[x])), None)
        confirmation = None
        if best is not None and (reached := self._ask(held_out, [best], "Confirming")):
            part = self._chair.only(reached)
            answers = (self._examiner.answers(part.questions, each) for each in (None, best))
            confirmation = Comparison.of(part, *answers)
        return Found([trials[method] for method in ranked], best, confirmation)

    def is_confirmed(self, comparison: Comparison) -> bool:
        recall = comparison[RECALL]
        return comparison[CHAIR_S].gain > 0 and recall.off - recall.on <= self._bound

    @property
    def _left(self) -> float:
        """Saved answers count as the time they took, so that a resumed search plans as before."""
        return self._deadline - time.monotonic() - sum(self._examiner.reused)

    @property
    def _cost(self) -> float:
        return max(self._examiner.seconds_an_answer, 1e-4)

    def _ask(
        self, images: Sequence[str], methods: Sequence[Method], title: str, reserve: float = 0
    ) -> list[str]:
        groups = {image: self._groups[image] for image in images}
        examiner = self._examiner

        def is_late(size: int) -> bool:
            return self._left - size * examiner.seconds_an_answer < reserve

        return examiner.ask(groups, [None, *methods], title, is_late)

    def _trials(self, images: Sequence[str], methods: Sequence[Method]) -> dict[Method, Trial]:
        part = self._chair.only(images)
        off, *scores = (
            Score.of(part, self._examiner.answers(part.questions, x)) for x in (None, *methods)
        )
        return {
            method: Trial(
                self._examiner.answerer.name(method),
                len(images),
                *(on[metric] - off[metric] for metric in (CHAIR_S, CHAIR_I, RECALL)),
            )
            for method, on in zip(methods, scores, strict=True)
        }

    def _rank(self, trial: Trial) -> tuple[float, float]:
        """The bound is soft here, as recall is noisy on the first few images."""
        return trial.chair_s + PENALTY * max(-trial.recall - self._bound, 0), trial.chair_i

    def _is_promising(self, trial: Trial) -> bool:
        return trial.chair_s < 0 and -trial.recall <= self._bound


def rounds(candidates: int, first: int, images: int) -> list[tuple[int, int]]:
    """The candidates in each round, and the images that they have seen by its end."""
    found = [(candidates, first)]
    while first < images:
        candidates, first = (
            max(math.ceil(candidates / 2), min(candidates, FINALISTS)),
            min(2 * first, images),
        )
        found.append((candidates, first))
    return found


def plan(candidates: int, images: int, captions: float) -> tuple[int, int]:
    """How many candidates to start with, and on how many images, to make so many `captions`.

    It pays for the rounds down to the finalists. Any after those take what time is left.
    """

    def cost(count: int, first: int) -> int:
        steps = rounds(count, first, min(images, first * max(count // FINALISTS, 1)))
        before = [0, *(seen for _, seen in steps)]
        return sum(
            (kept + 1) * (seen - done) for (kept, seen), done in zip(steps, before, strict=False)
        )

    least = min(FIRST_IMAGES, images)
    count = max((n for n in range(1, candidates + 1) if cost(n, least) <= captions), default=1)
    firsts = range(least, images + 1) if count == candidates else ()
    return count, max((n for n in firsts if cost(count, n) <= captions), default=least)
