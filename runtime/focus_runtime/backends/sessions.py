"""Create ONNX Runtime sessions."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from focus_runtime.backends.base import require

ERRORS_ONLY = 3


def onnxruntime() -> ModuleType:
    return require("onnxruntime", "onnxruntime")


def session_options() -> Any:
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
