"""Choose a backend. Each imports its library only when it is chosen."""

import logging
import platform
import shutil
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from focus_runtime.backends.base import Backend
from focus_runtime.backends.openvino import cpu_has_bf16
from focus_runtime.errors import FocusError, UnavailableError
from focus_runtime.folder import Folder
from focus_runtime.manifest import DecoderManifest

log = logging.getLogger(__name__)

_ON_X86 = platform.machine().lower() in ("x86_64", "amd64")
_GPU = ("tensorrt", "cuda", "torch")
_MODULES = {
    "tensorrt": "tensorrt",
    "cuda": "onnxruntime_cuda",
    "torch": "pytorch",
    "openvino": "openvino",
    "onnxruntime": "onnxruntime_cpu",
}
BACKENDS = ("auto", "cpu", *_MODULES)


def open_backend(folder: Folder[Any], name: str) -> Any:
    """The first of the named backends that this machine has, once it has passed the probe."""
    if name not in BACKENDS:
        raise FocusError(f"There is no backend {name!r}. Choose from {', '.join(BACKENDS)}.")
    passed_over: dict[str, UnavailableError] = {}
    for candidate in _candidates(folder, name):
        module = import_module(f"{__name__}.{_MODULES[candidate]}")
        # PyTorch also runs on a CPU, where `auto` has faster choices.
        load = module.load_on_gpu if (name, candidate) == ("auto", "torch") else module.load
        try:
            backend: Backend = load(folder)
        except UnavailableError as error:
            passed_over[candidate] = error
            continue
        gpu_expected = folder.manifest.target != "cpu" or shutil.which("nvidia-smi")
        if name == "auto" and candidate not in _GPU and gpu_expected:
            log.warning("Using the CPU, not a GPU.\n%s", _listed(passed_over))
        return backend
    raise UnavailableError(f"Backend {name} cannot run {folder.path}.\n{_listed(passed_over)}")


def _candidates(folder: Folder[Any], name: str) -> Iterator[str]:
    if name in _MODULES:
        yield name
        return
    if name == "auto":
        yield from _GPU
    cpu = ["openvino", "onnxruntime"] if _ON_X86 else ["onnxruntime"]
    # In fp32 the two are level, and OpenVINO would hold a decoder's floats at twice their size.
    has_floats = isinstance(folder.manifest, DecoderManifest) and not folder.manifest.quantization
    if _ON_X86 and has_floats and not would_use_bf16(folder):
        cpu.reverse()
    yield from cpu


def would_use_bf16(folder: Folder[Any]) -> bool:
    try:
        return folder.manifest.precision != "fp32" and cpu_has_bf16()
    except UnavailableError:
        return False


def _listed(errors: dict[str, UnavailableError]) -> str:
    return "\n".join(f"  {name}: {error}" for name, error in errors.items())
