"""Standard TensorRT and TensorRT-RTX: which is installed, and which suits a GPU."""

from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

from focus_runtime.backends.base import require
from focus_runtime.cuda.device import Gpu
from focus_runtime.errors import UnavailableError
from focus_runtime.manifest import TITLES, LibraryName

OLDEST_STANDARD = (10, 3)


@dataclass(frozen=True)
class Library:
    name: LibraryName
    module: Any

    @property
    def is_rtx(self) -> bool:
        return self.name == "tensorrt_rtx"

    @property
    def version(self) -> str:
        """The library's own, which libfocus sees too. A wheel that was reissued adds `.post1`."""
        return str(self.module.__version__).partition(".post")[0]

    @property
    def logger(self) -> Any:
        return _logger(self.module)

    def __str__(self) -> str:
        return f"{TITLES[self.name]} {self.version}"

    def supports(self, gpu: Gpu | None) -> bool:
        """Whether it can build for this GPU, or with none."""
        if self.is_rtx:
            return gpu is None or hasattr(self.module.ComputeCapability, f"SM{gpu.capability}")
        version = tuple(int(part) for part in self.version.split(".")[:2])
        return gpu is not None and version >= OLDEST_STANDARD


@cache
def _logger(module: Any) -> Any:
    """TensorRT keeps the first logger that it is given for the life of the process."""
    return module.Logger(module.Logger.ERROR)


def find_libraries(gpu: Gpu | None) -> list[Library]:
    """Those installed that suit `gpu`. Standard TensorRT is first, as it tunes on the device."""
    names: list[LibraryName] = ["tensorrt", "tensorrt_rtx"] if gpu else ["tensorrt_rtx"]
    installed = [Library(name, require(name, name)) for name in names if find_spec(name)]
    if suitable := [library for library in installed if library.supports(gpu)]:
        return suitable
    if gpu is None:
        raise UnavailableError(
            "With no GPU, only TensorRT-RTX can build engines. Install the `tensorrt-rtx` extra."
        )
    found = f"{installed[0]} does not support {gpu}" if installed else "TensorRT is not installed"
    raise UnavailableError(f"{found}. Install the `tensorrt` extra (10.3 or later).")
