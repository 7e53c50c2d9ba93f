"""Create ONNX Runtime sessions."""

import logging
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from focus_runtime.backends.base import require
from focus_runtime.errors import FocusError, UnavailableError

log = logging.getLogger(__name__)

ERRORS_ONLY = 3
PLAIN_WHEEL, GPU_WHEEL = "onnxruntime", "onnxruntime-gpu"
ENTRY = "onnxruntime/__init__.py"  # every variant has it, so uninstalling any one removes it


def onnxruntime() -> ModuleType:
    _check_installation()
    return require("onnxruntime", "onnxruntime")


@cache
def _check_installation() -> None:
    wheels = _wheels()
    names = sorted(wheel.name.split("-")[0].replace("_", "-") for wheel in wheels)
    clash = f"{' and '.join(names)} are installed together, and overwrite each other."
    try:
        module = require("onnxruntime", "onnxruntime")
        if not hasattr(module, "InferenceSession"):  # a leftover folder imports, as a namespace
            raise UnavailableError("Only remains of onnxruntime are here. Install onnxruntime.")
    except UnavailableError as error:
        if wheels and not (wheels[0].parent / ENTRY).exists():
            raise FocusError(
                f"{names[0]} has lost its files, as it does when another ONNX Runtime wheel is "
                f"uninstalled. {_repair(names)}"
            ) from error
        if len(wheels) > 1:
            raise FocusError(f"{clash} {_repair(names)}") from error
        raise
    if len(wheels) > 1:
        log.warning("%s %s", clash, _repair(names))


def _wheels() -> list[Path]:
    """The metadata of those that unpack into the package. Any later on the path do no harm."""
    for folder in sys.path:
        records = Path(folder).glob("onnxruntime*.dist-info/RECORD")
        if wheels := [r.parent for r in records if f"\n{ENTRY}," in f"\n{r.read_text('utf-8')}"]:
            return wheels
    return []


def _repair(names: list[str]) -> str:
    # The plain wheel comes as a dependency, so any other is the one that was chosen.
    chosen = next((name for name in names if name != PLAIN_WHEEL), PLAIN_WHEEL)
    wanted = f"'{GPU_WHEEL}[cuda,cudnn]'" if GPU_WHEEL in names else chosen
    return f"Run `pip uninstall {' '.join(names)}`, then `pip install {wanted}`."


def session_options() -> Any:
    onnxruntime().disable_telemetry_events()  # Windows' own tracing ignores ORT_DISABLE_TELEMETRY
    options = onnxruntime().SessionOptions()
    options.log_severity_level = ERRORS_ONLY
    # Sessions take turns, and threads that spin after a run would slow the next session down.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def cpu_session(path: Path, options: Any = None) -> Any:
    if options is None:
        options = session_options()
        # Without VNNI, an x86 CPU's fastest product of two int8 tensors saturates.
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime().InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def in_place_options(*, integers: bool = False) -> Any:
    """Weights are used where they are mapped. Folding would copy them all, widened, into memory.

    Integer weights are small, and their fast kernels need a packed copy.
    """
    options = session_options()
    options.add_session_config_entry("optimization.disable_specified_optimizers", "ConstantFolding")
    options.add_session_config_entry("session.disable_prepacking", str(int(not integers)))
    options.enable_mem_pattern = False  # it would keep a second arena for each shape
    return options


def session_runner(session: Any) -> Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]:
    names = [port.name for port in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))
