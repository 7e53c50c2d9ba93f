"""Run parts side by side, each in a process of its own, and keep the JSON up to date."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.gpu.part import ALONE, ASKING, RECORD
from focus_runtime.files import replacing

MOST_ALONE = 60  # seconds, so that one part's hang does not cost the others their time
THREADS = dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), "4")


class Running:
    def __init__(self, name: str, results: dict[str, Any], work: Path) -> None:
        self.entry, self._began = results["parts"][name], time.monotonic()
        self.folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=work)).absolute()
        mode = "rehearsal" if results["rehearsal"] else results["backend"]
        # A killed part cannot remove its temporary files, so they go in its folder.
        places = dict.fromkeys(("XDG_CACHE_HOME", "PYTEST_DEBUG_TEMPROOT"), str(self.folder))
        with (self.folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-um", "benchmarks.gpu.part", name, mode, self.folder],
                stdout=log,
                stderr=log,
                env=THREADS | os.environ | places,
                process_group=0,
            )
        self.entry["status"] = "running"

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def update(self, verdict: str | None) -> bool:
        """Whether it has ended. A `verdict` ends it."""
        code = self._process.poll()
        with suppress(FileNotFoundError):
            self.entry |= json.loads((self.folder / RECORD).read_text())
        with suppress(FileNotFoundError):
            if time.time() - (self.folder / ALONE).stat().st_mtime > MOST_ALONE:
                verdict = "hung"
        if code is None and not verdict:
            return False
        self.send(signal.SIGKILL)
        if code is not None:
            missed = any(x["met"] is False for x in self.entry.get("figures", ()))
            verdict = "failed" if code else "missed" if missed else "passed"
        if verdict != "passed":
            self.entry["log"] = (self.folder / "log").read_text(errors="replace").splitlines()[-80:]
        status = "skipped" if "skipped" in self.entry else verdict
        self.entry |= {"status": status, "seconds": round(time.monotonic() - self._began)}
        shutil.rmtree(self.folder, ignore_errors=True)
        return True


def give_way(parts: list[Running]) -> None:
    """While one part is being timed, the others are paused: it has the GPU and every core."""
    first = next((x for flag in (ALONE, ASKING) for x in parts if (x.folder / flag).exists()), None)
    for part in parts:
        part.send(signal.SIGCONT if first in (None, part) else signal.SIGSTOP)
    if first and (asking := first.folder / ASKING).exists():
        asking.touch()
        asking.rename(first.folder / ALONE)


def supervise(results: dict[str, Any], out: Path, work: Path, jobs: int, deadline: float) -> None:
    for folder in (work, out.parent):
        folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or paused parts would be left
    waiting, running = list(results["parts"]), dict[str, Running]()

    def update(verdict: str | None) -> None:
        for name in [name for name, part in running.items() if part.update(verdict)]:
            entry = running.pop(name).entry
            print(f"{name}: {entry['status']} after {entry['seconds']} s", flush=True)
        with replacing(out) as partial:
            partial.write_text(json.dumps(results, indent=1) + "\n")

    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < jobs:
                name = waiting.pop(0)
                running[name] = Running(name, results, work)
            give_way(list(running.values()))
            time.sleep(0.2)
            update(None)
    finally:
        update("interrupted" if time.monotonic() < deadline else "out of time")
