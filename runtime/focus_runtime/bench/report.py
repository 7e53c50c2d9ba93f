"""A measurement, as it is shown and as a baseline file holds it."""

from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from focus_runtime.bench.machine import Hardware
from focus_runtime.errors import FocusError
from focus_runtime.files import replacing
from focus_runtime.summaries import table
from focus_runtime.versioned import read_versioned

FORMAT_VERSION = 1
LEAST_RUNS = 3

Milliseconds = Annotated[float, Meta(gt=0)]


class Timing(Struct, frozen=True):
    median_ms: float
    p95_ms: float
    max_ms: float
    peak_bytes: int  # the process's resident memory

    @classmethod
    def of(cls, times_ms: list[float], peak_bytes: int) -> "Timing":
        median, tail, longest = map(float, np.percentile(times_ms, [50, 95, 100]))
        return cls(median, tail, longest, peak_bytes)

    def __str__(self) -> str:
        times = (f"{time:10.2f}" for time in (self.median_ms, self.p95_ms, self.max_ms))
        return f"{' '.join(times)} {self.peak_bytes / 1e6:10.0f}"


class Report(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    family: str
    backend: str
    hardware: Hardware
    versions: dict[str, str]
    work: dict[str, str]  # the inputs and the options
    total: Timing
    parts: dict[str, Timing]
    per_second: float  # images or answers, when they are given as a list
    gpu_bytes: int | None  # in use on the whole GPU
    agreement: float | None  # the share of fast decoding's tokens that exact decoding gives too
    samples_ms: Annotated[list[Milliseconds], Meta(min_length=LEAST_RUNS)]

    def __str__(self) -> str:
        rows: dict[str, object] = {
            "engine": f"{self.family} on {self.backend}",
            "hardware": self.hardware,
            "versions": ", ".join(map(" ".join, self.versions.items())),
            f"{len(self.samples_ms)} runs": " median ms     p95 ms     max ms    peak MB",
            **self.parts,
            "total": self.total,
            "throughput": f"{self.per_second:.3g} a second",
        }
        if self.gpu_bytes is not None:
            rows["GPU memory"] = f"{self.gpu_bytes / 1e6:.0f} MB in use, by all processes"
        if self.agreement is not None:
            rows["agreement"] = f"{self.agreement:.1%} of the tokens are those of exact decoding"
        return table(rows)


def read_baseline(path: Path) -> Report:
    if not path.is_file():
        raise FocusError(f"There is no baseline at {path}. Make one with --save.")
    report: Report = read_versioned(
        path, Report, FORMAT_VERSION, "is not a baseline", "Make one with --save."
    )
    return report


def check_savable(path: Path) -> None:
    """A baseline replaces only an earlier one."""
    if path.exists():
        try:
            read_baseline(path)
        except FocusError as error:
            raise FocusError(
                f"{path} is not a baseline, so it was left as it is. Choose another name."
            ) from error
    path.parent.mkdir(parents=True, exist_ok=True)


def write_baseline(path: Path, report: Report) -> None:
    with replacing(path) as partial:
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
