"""What every backend has, whichever pipeline it runs."""

import threading
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import numpy as np

from focus_runtime.errors import UnavailableError
from focus_runtime.manifest import Manifest, graph_precision

TensorShapes = dict[str, tuple[int, ...]]

_TYPES: dict[str, type[np.generic]] = {
    "pixels": np.uint8,
    **dict.fromkeys(("keep", "invert", "present", "answer"), np.bool_),
    **dict.fromkeys(("slots", "keys", "grid", "windows"), np.int32),
    **dict.fromkeys(("codes", "ids", "next_ids", "rows", "next_rows", "counts"), np.int32),
    **dict.fromkeys(("start", "fresh", "record"), np.int32),
}


class Ports(NamedTuple):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def tensor_type(name: str) -> type[np.generic]:
    return _TYPES.get(name, np.float32)


class Backend:
    name: str
    on_gpu = False
    watcher: Callable[[str], None] | None = None  # is told as each part of a run ends

    def __init__(
        self, manifest: Manifest, library: str, device: str, precision: str, max_batch: int
    ) -> None:
        integers = manifest.quantization and manifest.quantization.type
        self.precision = integers or precision  # the coarsest in use
        self.max_batch = max_batch
        self.description = (
            f"{library}, {device}, {f'{integers} and ' if integers else ''}{precision}"
        )
        self._lock = threading.Lock()

    def gpu_bytes(self) -> int | None:
        return None

    def _ended(self, part: str) -> None:
        if self.watcher:
            self._wait()
            self.watcher(part)

    def _wait(self) -> None:
        """For all work that has been enqueued."""


def precision_as_written(manifest: Manifest) -> str:
    """The precision of a backend that runs the graphs' own types."""
    written = graph_precision(manifest.target, manifest.precision)
    if manifest.precision not in ("auto", written):
        raise UnavailableError(
            "This folder asks for bf16 on a CPU, which only OpenVINO computes. Export it again "
            "without --precision."
        )
    return written


def require(module: str, package: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise UnavailableError(f"Cannot import {module} ({error}). Install {package}.") from error
