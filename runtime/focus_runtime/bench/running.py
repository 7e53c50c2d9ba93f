"""One whole run of the bench, for the command and for the pytest fixture."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from focus_runtime.bench import regression
from focus_runtime.bench.measuring import measure
from focus_runtime.bench.report import (
    LEAST_RUNS,
    Report,
    check_savable,
    read_baseline,
    write_baseline,
)
from focus_runtime.bench.workload import Workload
from focus_runtime.engine import Engine
from focus_runtime.errors import FocusError
from focus_runtime.images import ImageLike

log = logging.getLogger(__name__)

ATTEMPTS = 3


def run_bench(
    open_engine: Callable[[], Engine],
    images: Sequence[ImageLike] = (),
    *,
    save: Path | None = None,
    baseline: Path | None = None,
    runs: int | None = None,
    tolerance: float = regression.TOLERANCE,
    **options: Any,
) -> tuple[Report, regression.Comparison | None]:
    """A regression has to show in every attempt, as a burst of other load passes."""
    if not 0 <= tolerance <= 1:
        raise FocusError(f"The tolerance is a share from 0 to 1, such as 0.1, not {tolerance}.")
    if runs is not None and runs < LEAST_RUNS:
        raise FocusError(f"The bench needs at least {LEAST_RUNS} runs, not {runs}.")
    if save:
        check_savable(save)
    before = read_baseline(baseline) if baseline else None
    if before:
        regression.check_hardware(before)
    with tempfile.TemporaryDirectory() as scratch:
        workload = Workload(engine := open_engine(), images, options, Path(scratch))
        if before is None:
            report = measure(workload, runs)
            if save:
                write_baseline(save, report)
            return report, None
        regression.check_work(before, engine.manifest.family, workload.description)
        for attempt in range(1, ATTEMPTS + 1):
            comparison = regression.compare(before, report := measure(workload, runs), tolerance)
            if not comparison.regressed:
                break
            log.info(
                "Slower by %.1f%% in attempt %d of %d",
                100 * comparison.ratio - 100,
                attempt,
                ATTEMPTS,
            )
        return report, comparison
