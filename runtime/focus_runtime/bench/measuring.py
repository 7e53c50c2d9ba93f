"""Time a workload whole and by its parts, and watch its memory."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle
from time import perf_counter

import psutil

from focus_runtime.backends.base import Backend
from focus_runtime.bench.machine import find_hardware, find_versions
from focus_runtime.bench.report import LEAST_RUNS, Report, Timing
from focus_runtime.bench.workload import Workload

log = logging.getLogger(__name__)

USUAL_RUNS, LEAST_SECONDS, MOST_SECONDS = 30, 5, 120
LIST_SECONDS = 2
MEMORY_INTERVAL = 0.001


def measure(workload: Workload, runs: int | None = None) -> Report:
    """Without `runs`: 30, or more to fill five seconds, or as few as 3 if they take two minutes."""
    backend = workload.engine.backend
    log.info("Warming up")
    for image in workload.images:  # compiles, and captures CUDA graphs
        workload.run(image)
    peaks = _peak_memory(workload)
    # Watching makes a GPU wait after each part, so there the totals need runs of their own.
    totals, parts = _time(workload, runs, watched=True)
    if backend.on_gpu:
        totals = _time(workload, runs, watched=False)[0]
    total = Timing.of(totals, max(peaks.values()))
    count = max(2 * backend.max_batch, min(int(1000 * LIST_SECONDS / total.median_ms), len(totals)))
    start = perf_counter()
    workload.run_list(count)
    per_second = count / (perf_counter() - start)
    return Report(
        family=workload.engine.manifest.family,
        backend=backend.description,
        hardware=find_hardware(),
        versions=find_versions(),
        work=workload.description,
        total=total,
        parts={name: Timing.of(times, peaks[name]) for name, times in parts.items()},
        per_second=per_second,
        gpu_bytes=backend.gpu_bytes(),
        agreement=workload.agreement(),
        samples_ms=totals,
    )


@contextmanager
def _watching(backend: Backend, watcher: Callable[[str], None] | None) -> Iterator[None]:
    backend.watcher = watcher
    try:
        yield
    finally:
        backend.watcher = None


def _time(
    workload: Workload, runs: int | None, *, watched: bool
) -> tuple[list[float], dict[str, list[float]]]:
    totals: list[float] = []
    parts: dict[str, list[float]] = defaultdict(list)
    marks: list[tuple[str, float]] = []
    shown = began = perf_counter()

    def enough() -> bool:
        count, seconds = len(totals), perf_counter() - began
        if count < LEAST_RUNS or count % len(workload.images):  # each image counts equally
            return False
        if runs:
            return count >= runs
        return seconds > (LEAST_SECONDS if count >= USUAL_RUNS else MOST_SECONDS)

    def mark(part: str) -> None:
        marks.append((part, perf_counter()))

    with _watching(workload.engine.backend, mark if watched else None):
        for image in cycle(workload.images):
            if enough():
                break
            marks.clear()
            last = start = perf_counter()
            workload.run(image)
            totals.append(1000 * (perf_counter() - start))
            spent: dict[str, float] = defaultdict(float)
            for part, time in marks:
                spent[part], last = spent[part] + 1000 * (time - last), time
            for part, milliseconds in spent.items():
                parts[part].append(milliseconds)
            if start - shown > LEAST_SECONDS:
                shown = start
                log.info("Timed %d runs", len(totals))
    return totals, parts


def _peak_memory(workload: Workload) -> dict[str, int]:
    """Sampled in runs of its own, as the sampling takes time."""
    process, done = psutil.Process(), threading.Event()
    peaks: dict[str, int] = defaultdict(int)
    highest = 0

    def sample() -> None:
        nonlocal highest
        while not done.wait(MEMORY_INTERVAL):
            highest = max(process.memory_info().rss, highest)

    def mark(part: str) -> None:
        nonlocal highest
        peaks[part], highest = max(peaks[part], highest, process.memory_info().rss), 0

    (sampler := threading.Thread(target=sample)).start()
    try:
        with _watching(workload.engine.backend, mark):
            for image in workload.images:
                workload.run(image)
    finally:
        done.set()
        sampler.join()
    return peaks
