"""The tests that need a real GPU. A rehearsal runs a few of their twins, on doubles."""

import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from benchmarks.gpu.part import Part

SELECTION = "tests/runtime/test_selection.py"
ENGINES = ("tests/runtime/test_gpu.py", "tests/runtime/test_gpu_decoder.py")
OPTIONS = ("-q", "--tb=short", "-pno:cacheprovider")
REHEARSED = "shim-sm86 and ties"
TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")


class Recorder:
    """Notes each case as it ends, so that running out of time loses none."""

    def __init__(self, part: Part) -> None:
        self._part, self.cases = part, dict[str, str]()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            why = "" if report.passed else f": {report.longreprtext[-1500:]}"
            self.cases[report.nodeid] = report.outcome + why
            self._part.note(cases=self.cases)


def run(part: Part, needed: str, *arguments: str) -> None:
    """pytest also succeeds if it skips everything, so cases named `needed` have to pass."""
    recorder = Recorder(part)
    part.check("pytest's exit status", pytest.main([*OPTIONS, *arguments], [recorder]), at_most=0)
    passed = sum(needed in name and x == "passed" for name, x in recorder.cases.items())
    part.check(f"cases passed on '{needed}'", passed, at_least=1)


def selection(part: Part) -> None:
    needed, chosen = ("shim", REHEARSED) if part.rehearsal else ("gpu", "gpu")
    run(part, needed, SELECTION, "-k", chosen)


def engines(part: Part) -> None:
    needed, chosen, workers = f"real {part.backend}", "real and not double", 4
    if part.rehearsal:
        needed, chosen, workers = "torch", "long_block and torch", 1
    run(part, needed, *ENGINES, "-k", chosen, *[f"-n{workers}"] * bool(find_spec("xdist")))


def sanitizer(part: Part) -> None:
    if not (part.rehearsal or shutil.which("compute-sanitizer")):
        part.note(skipped="compute-sanitizer is not on the PATH")
        return
    chosen = REHEARSED if part.rehearsal else "gpu and (fp64_does or TestEachPath)"
    tests = [sys.executable, "-m", "pytest", *OPTIONS, SELECTION, "-k", chosen]
    for tool in ["no tool"] if part.rehearsal else TOOLS:
        # The bindings ask for functions that the driver may lack. We check our own calls' status.
        watch = f"compute-sanitizer --tool {tool} --error-exitcode 1 --report-api-errors no".split()
        status = subprocess.run(tests if part.rehearsal else watch + tests).returncode
        part.check(f"exit status under {tool}", abs(status), at_most=0)
