"""One part's process: what it is given, and how it records its figures."""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

from focus_runtime.files import replacing

PARTS = {  # the longest first
    "mmada": "decoders.against_published",
    "engine-tests": "suite.engines",
    **dict.fromkeys(("qwen2.5-vl", "internvl", "llava", "llava-32"), "encoders.time_and_check"),
    "mmada-4-layers": "decoders.shifts_and_check",
    "lumina": "decoders.check_lumina",
    **dict.fromkeys(("shikra", "smolvlm"), "encoders.check_only"),
    "sanitizer": "suite.sanitizer",
    "selection-tests": "suite.selection",
    "selection": "selection.time_kernel",
}
RECORD, ASKING, ALONE = "record.json", "asking", "alone"  # files that the supervisor watches


class Part:
    def __init__(self, name: str, mode: str, folder: Path) -> None:
        self.name, self.folder, self.rehearsal = name, folder, mode == "rehearsal"
        self.backend = "torch" if self.rehearsal else mode
        self._record: dict[str, Any] = {"figures": []}

    def note(self, **facts: object) -> None:
        self._record |= facts
        with replacing(self.folder / RECORD) as partial:
            partial.write_text(json.dumps(self._record))

    def check(self, name: str, value: float, *, judged: bool = True, **target: float) -> None:
        """The `target` is `at_least` or `at_most`. NaN meets neither."""
        ((side, bound),) = target.items()
        met = bool({"at_least": value >= bound, "at_most": value <= bound}[side])
        measured = float(value) if math.isfinite(value) else None
        figure = {"name": name, "measured": measured, "target": target}
        self.note(figures=[*self._record["figures"], figure | {"met": met if judged else None}])

    def speed(self, name: str, value: float, **target: float) -> None:
        self.check(name, value, judged=not self.rehearsal, **target)

    def race(self, contenders: dict[str, Callable[[], object]], rounds: int) -> list[float]:
        """Each one's median in ms. A contender ends by waiting for the GPU."""
        from benchmarks.common import race  # slow to import, and the supervisor has no use for it

        for run in 2 * list(contenders.values()):  # compiles and captures, while others work
            run()
        (self.folder / ASKING).touch()
        while not (self.folder / ALONE).exists():
            time.sleep(0.05)
        time.sleep(0.5)  # what the others had enqueued drains
        timed = {name: lambda _, run=run: run() for name, run in contenders.items()}
        times = race(timed, range(1 if self.rehearsal else rounds), pause=0)
        (self.folder / ALONE).unlink()
        ms = {name: 1000 * median(seconds) for name, seconds in times.items()}
        self.note(median_ms=[*self._record.get("median_ms", []), ms])
        return list(ms.values())


if __name__ == "__main__":
    part = Part(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
    os.nice(0 if part.name == "mmada" else 5)  # it decides how long the whole takes
    module, function = PARTS[part.name].split(".")
    if part.rehearsal and module != "suite":  # pytest's cases install their own
        import_module("benchmarks.gpu.rehearsal").install_doubles()
    getattr(import_module(f"benchmarks.gpu.{module}"), function)(part)
