"""The first visible GPU with one stream, through the driver API."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from focus_runtime.backends.base import require
from focus_runtime.errors import FocusError, UnavailableError

MIN_CAPABILITY = 75
BINDINGS = "the `cuda` extra (cuda-bindings and NVRTC)"


class SpoiltCaptureError(FocusError):
    """Another thread can cause this at any time, by waiting for the whole GPU."""


def load_driver() -> ModuleType:
    return require("cuda.bindings.driver", BINDINGS)


def checked(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """cuda-bindings returns a status first, and then any result."""
    status, *results = function(*arguments)
    if status != 0:
        spoilt = status.name == "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"
        kind = SpoiltCaptureError if spoilt else FocusError
        raise kind(f"{function.__name__} failed with {status.name}.")
    return results if len(results) > 1 else results[0] if results else None


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 86 for SM 8.6

    def __str__(self) -> str:
        return f"{self.name} (SM {self.capability / 10})"


def find_gpu() -> Gpu:
    driver = load_driver()
    try:
        checked(driver.cuInit, 0)
        device = checked(driver.cuDeviceGet, 0)
    except (RuntimeError, FocusError) as error:  # RuntimeError: there is no driver library
        raise UnavailableError(
            "No NVIDIA GPU with a working driver was found. Check `nvidia-smi`."
        ) from error
    attributes = driver.CUdevice_attribute
    major, minor = (
        checked(driver.cuDeviceGetAttribute, attribute, device)
        for attribute in (
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    name = checked(driver.cuDeviceGetName, 256, device).split(b"\0")[0].decode()
    gpu = Gpu(name, 10 * major + minor)
    if gpu.capability < MIN_CAPABILITY:
        raise UnavailableError(f"{gpu} is older than SM 7.5, the oldest supported.")
    return gpu


class Handle:
    """A driver object or device address, released when the last reference to it goes."""

    def __init__(self, device: "Device", raw: Any, release: Callable[[Any], Any]) -> None:
        self.raw = raw
        weakref.finalize(self, _release, device.driver, device.context, release, raw).atexit = False

    def __int__(self) -> int:
        return int(self.raw)


def _release(driver: Any, context: Any, release: Callable[[Any], Any], raw: Any) -> None:
    driver.cuCtxPushCurrent(context)
    release(raw)
    driver.cuCtxPopCurrent()


class Device:
    """Every method but `current` must be called inside `with device.current()`."""

    def __init__(self) -> None:
        self.gpu = find_gpu()
        self.driver = driver = load_driver()
        self._uploading: list[np.ndarray] = []
        # The primary context is the one that TensorRT, ONNX Runtime and PyTorch use.
        self.context = checked(driver.cuDevicePrimaryCtxRetain, checked(driver.cuDeviceGet, 0))
        with self.current():
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.stream = Handle(
                self, checked(driver.cuStreamCreate, flags), driver.cuStreamDestroy
            )

    @contextmanager
    def current(self) -> Iterator[None]:
        checked(self.driver.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            self.driver.cuCtxPopCurrent()

    def allocate(self, size: int) -> Handle:
        return Handle(self, checked(self.driver.cuMemAlloc, max(size, 1)), self.driver.cuMemFree)

    def used_bytes(self) -> int:
        free, total = checked(self.driver.cuMemGetInfo)
        return int(total - free)

    def upload(self, target: Handle, source: np.ndarray) -> None:
        """The driver may read `source` until the next wait, so it must not change before then."""
        self._uploading.append(source)
        self._enqueue(self.driver.cuMemcpyHtoDAsync, target.raw, source.ctypes.data, source.nbytes)

    def download(self, target: np.ndarray, source: Handle) -> None:
        self._enqueue(self.driver.cuMemcpyDtoHAsync, target.ctypes.data, source.raw, target.nbytes)

    def copy(self, address: int, source: Handle, size: int) -> None:
        self._enqueue(self.driver.cuMemcpyDtoDAsync, address, source.raw, size)

    def synchronize(self) -> None:
        self._enqueue(self.driver.cuStreamSynchronize)
        self._uploading.clear()

    def load_module(self, cubin: bytes) -> Handle:
        return Handle(
            self, checked(self.driver.cuModuleLoadData, cubin), self.driver.cuModuleUnload
        )

    def kernel(self, module: Handle, name: str) -> Any:
        return checked(self.driver.cuModuleGetFunction, module.raw, name.encode())

    def launch(self, kernel: Any, blocks: tuple[int, int], threads: int, *arguments: Any) -> None:
        """`arguments` are ctypes values, which the driver copies before it returns."""
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        shape = (*blocks, 1, threads, 1, 1)
        launch = self.driver.cuLaunchKernel
        checked(launch, kernel, *shape, 0, self.stream.raw, ctypes.addressof(pointers), 0)

    def capture(self, work: Callable[[], None]) -> Handle:
        """Record what `work` enqueues as a CUDA graph, without running it."""
        driver = self.driver
        # Relaxed, so that what the host's other code allocates meanwhile does not fail.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(driver.cuStreamBeginCapture, self.stream.raw, mode)
        try:
            work()
        finally:
            graph = Handle(self, self._enqueue(driver.cuStreamEndCapture), driver.cuGraphDestroy)
        return Handle(
            self, checked(driver.cuGraphInstantiate, graph.raw, 0), driver.cuGraphExecDestroy
        )

    def replay(self, graph: Handle) -> None:
        self._enqueue(self.driver.cuGraphLaunch, graph.raw)

    def _enqueue(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return checked(function, *arguments, self.stream.raw)
