"""What a measurement was made on."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from msgspec import Struct

from focus_runtime.cuda.device import find_gpu
from focus_runtime.errors import UnavailableError

PACKAGES = ("focus-runtime", "focus-export", "numpy", "pillow", "onnxruntime")
# Virtual machines give several generations of a CPU one name, so its numbers count too.
CPU_FIELDS = re.compile(r"^(?:model name|cpu family|model|CPU implementer|CPU part)\s*: (.+)", re.M)


class Hardware(Struct, frozen=True):
    cpu: str
    cores: int  # that this process may use
    gpu: str | None

    def __str__(self) -> str:
        return f"{self.cores} cores of {self.cpu}" + (f", {self.gpu}" if self.gpu else "")


def find_hardware() -> Hardware:
    if platform.system() == "Linux":
        fields = CPU_FIELDS.findall(Path("/proc/cpuinfo").read_text())
        cpu = " ".join(sorted(dict.fromkeys(fields), key=str.isdigit))
        cores = len(os.sched_getaffinity(0))
    else:
        cpu, cores = platform.processor(), os.cpu_count() or 1
    try:
        return Hardware(cpu, cores, str(find_gpu()))
    except UnavailableError:
        return Hardware(cpu, cores, None)


def find_versions() -> dict[str, str]:
    """The backend's own is in its description."""
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
