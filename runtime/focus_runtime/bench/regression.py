"""Tell a slowdown from noise."""

import numpy as np
from msgspec import Struct

from focus_runtime.bench.machine import find_hardware
from focus_runtime.bench.report import Report
from focus_runtime.errors import FocusError

TOLERANCE = 0.07  # for what differs from process to process, which one's samples do not show
QUARTILE = 25  # other load adds to some runs, and a regression to all
RESAMPLES = 1000


class Comparison(Struct, frozen=True):
    ratio: float  # of the lower quartiles of the times, ours over the baseline's
    least: float  # its 90% interval
    most: float
    tolerance: float

    @property
    def regressed(self) -> bool:
        return self.least > 1 + self.tolerance

    def __str__(self) -> str:
        verdict = "REGRESSION" if self.regressed else "no regression"
        if not self.regressed and self.most > 1 + self.tolerance:
            verdict += " beyond the noise, which more --runs would lessen"
        return (
            f"{verdict}: {self.ratio - 1:+.1%} against the baseline ({self.least - 1:+.1%} to "
            f"{self.most - 1:+.1%}), with {self.tolerance:.0%} allowed"
        )


def check_hardware(baseline: Report) -> None:
    if baseline.hardware != (ours := find_hardware()):
        raise FocusError(
            f"The baseline is from other hardware: {baseline.hardware}, and this is {ours}. Save "
            "one on this machine."
        )


def check_work(baseline: Report, family: str, work: dict[str, str]) -> None:
    theirs, ours = {"family": baseline.family} | baseline.work, {"family": family} | work
    for name in sorted(theirs | ours):
        if theirs.get(name) != ours.get(name):
            raise FocusError(
                f"The baseline timed other work: its {name} is {theirs.get(name, 'not given')}, "
                f"and here {ours.get(name, 'not given')}. Give the same, or save a new one."
            )


def compare(baseline: Report, report: Report, tolerance: float) -> Comparison:
    random = np.random.default_rng(0)

    def quartiles(samples: list[float]) -> np.ndarray:
        resampled = random.choice(samples, (RESAMPLES, len(samples)))
        return np.asarray(np.percentile(np.vstack([samples, resampled]), QUARTILE, axis=1))

    ratios = quartiles(report.samples_ms) / quartiles(baseline.samples_ms)
    least, most = map(float, np.percentile(ratios, [5, 95]))
    return Comparison(float(ratios[0]), least, most, tolerance)
