"""The `focus_bench` fixture. pytest finds this module through an entry point."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest

from focus_runtime.bench.report import Report
from focus_runtime.bench.running import run_bench
from focus_runtime.engine import Engine, load
from focus_runtime.errors import FocusError
from focus_runtime.images import ImageLike

PathLike = str | os.PathLike[str]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--focus-save", action="store_true", help="have focus_bench save its baselines"
    )


@pytest.fixture
def focus_bench(request: pytest.FixtureRequest) -> Callable[..., Report]:
    """`focus_bench(engine or folder, baseline, images, **options)` fails on a regression."""

    def bench(
        engine: Engine | PathLike,
        baseline: PathLike | None = None,
        images: Sequence[ImageLike] = (),
        **options: Any,
    ) -> Report:
        __tracebackhide__ = True
        role = "save" if request.config.getoption("--focus-save") else "baseline"
        options[role] = Path(baseline) if baseline else None
        listed: Any = images if isinstance(images, list | tuple) else [images]
        try:
            report, comparison = run_bench(
                lambda: engine if isinstance(engine, Engine) else load(engine), listed, **options
            )
        except FocusError as error:
            raise pytest.fail.Exception(
                str(error).replace("--save", "--focus-save"), False
            ) from None
        if comparison and comparison.regressed:
            pytest.fail(f"{comparison}\n{report}", pytrace=False)
        return report

    return bench
