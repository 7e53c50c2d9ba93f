"""Create ONNX Runtime sessions."""

from pathlib import Path
from types import ModuleType
from typing import Any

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
    return onnxruntime().InferenceSession(
        str(path), options or session_options(), providers=["CPUExecutionProvider"]
    )
