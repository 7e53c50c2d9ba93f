"""Choose a backend. Each imports its library only when it is chosen."""

import logging
import platform
import shutil
from importlib import import_module

from focus_runtime.backends.base import Backend
from focus_runtime.errors import FocusError, UnavailableError
from focus_runtime.folder import Folder

log = logging.getLogger(__name__)

_ON_X86 = platform.machine().lower() in ("x86_64", "amd64")
_CPU = ("openvino", "onnxruntime") if _ON_X86 else ("onnxruntime",)
_GPU = ("tensorrt", "cuda")
_MODULES = {
    "tensorrt": "tensorrt",
    "cuda": "onnxruntime_cuda",
    "openvino": "openvino",
    "onnxruntime": "onnxruntime_cpu",
}
_GROUPS = {"auto": (*_GPU, *_CPU), "cpu": _CPU}
BACKENDS = (*_GROUPS, *_MODULES)


def open_backend(folder: Folder, name: str) -> Backend:
    """The first of the named backends that this machine has, once it has passed the probe."""
    if name not in BACKENDS:
        raise FocusError(f"There is no backend {name!r}. Choose from {', '.join(BACKENDS)}.")
    passed_over: dict[str, UnavailableError] = {}
    for candidate in _GROUPS.get(name, (name,)):
        try:
            backend: Backend = import_module(f"{__name__}.{_MODULES[candidate]}").load(folder)
        except UnavailableError as error:
            passed_over[candidate] = error
            continue
        gpu_expected = folder.manifest.target != "cpu" or shutil.which("nvidia-smi")
        if name == "auto" and candidate not in _GPU and gpu_expected:
            log.warning("Using the CPU, not a GPU.\n%s", _listed(passed_over))
        return backend
    raise UnavailableError(f"Backend {name} cannot run {folder.path}.\n{_listed(passed_over)}")


def _listed(errors: dict[str, UnavailableError]) -> str:
    return "\n".join(f"  {name}: {error}" for name, error in errors.items())
