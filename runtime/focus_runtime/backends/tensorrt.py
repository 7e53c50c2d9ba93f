"""TensorRT, standard or RTX: both stages and the selection run as one CUDA graph."""

import shlex
from collections.abc import Callable
from typing import Any

from focus_runtime.backends.base import Backend
from focus_runtime.backends.gpu import INPUTS, OUTPUTS, GpuBackend, TensorShapes
from focus_runtime.cuda.device import Device, Gpu, find_gpu
from focus_runtime.errors import FocusError, UnavailableError
from focus_runtime.folder import Folder
from focus_runtime.manifest import Build
from focus_runtime.probe import proven
from focus_runtime.tensorrt_library import Library, find_libraries

OLDEST_PORTABLE = 80  # what a TensorRT-RTX engine built with no GPU runs on


class TensorRt(GpuBackend):
    name = "tensorrt"

    def __init__(self, folder: Folder, library: Library, build: Build, device: Device) -> None:
        super().__init__(folder.manifest, str(library), device)
        self._library = library
        self._contexts: list[Any] = []  # assigned before what they depend on, so released first
        self._configs: list[Any] = []
        self._engines: list[Any] = []
        self._runtime = library.module.Runtime(library.logger)
        for name in build.stages:
            engine = self._runtime.deserialize_cuda_engine((folder.path / name).read_bytes())
            if engine is None:
                raise FocusError(f"{library} cannot load {name} on {device.gpu}. {_remedy(folder)}")
            self._engines.append(engine)
        # The stages never overlap, so they share their scratch memory.
        size = max(engine.device_memory_size_v2 for engine in self._engines)
        self._scratch = device.allocate(size)
        for engine, inputs, outputs in zip(self._engines, INPUTS, OUTPUTS, strict=True):
            context = self._create_context(engine)
            context.set_device_memory(int(self._scratch), size)
            for name in (*inputs, *outputs):
                self._call(context.set_tensor_address, name, int(self._buffers[name]))
            self._contexts.append(context)

    def _create_context(self, engine: Any) -> Any:
        trt = self._library.module
        setting = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._library.is_rtx:
            config = engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(setting)
            # By default RTX starts on generic kernels, which a CUDA graph would keep for good.
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager
            self._configs.append(setting := config)
        return self._call(engine.create_execution_context, setting)

    def _set_shapes(self, shapes: TensorShapes) -> None:
        for context, inputs in zip(self._contexts, INPUTS, strict=True):
            for name in inputs:
                self._call(context.set_input_shape, name, shapes[name])

    def _enqueue(self, select: Callable[[], None] | None, *, repeated: bool) -> None:
        stream = int(self._device.stream)

        def work() -> None:
            self._call(self._contexts[0].execute_async_v3, stream)
            if select:
                select()
            self._call(self._contexts[1].execute_async_v3, stream)

        # The first run after a change of shape does work that cannot be captured.
        if repeated and (self._graph is not None or self._capturable(stream)):
            self._replay(work)
        else:
            work()

    def _capturable(self, stream: int) -> bool:
        return not self._library.is_rtx or all(
            c.is_stream_capturable(stream) for c in self._contexts
        )

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """TensorRT reports a failure by returning False or None."""
        result = method(*arguments)
        if result is None or result is False:
            raise FocusError(f"{self._library}: {method.__name__} failed; its message is above.")
        return result


def load(folder: Folder) -> Backend:
    gpu = find_gpu()
    libraries, builds = find_libraries(gpu), folder.manifest.builds
    if not builds:
        raise UnavailableError(f"The folder has no TensorRT engines. {_remedy(folder)}")
    for library in libraries:
        for build in builds:
            if _fits(build, library, gpu):
                return load_build(folder, library, build)
    built = "; ".join(map(str, builds))
    raise FocusError(
        f"The engines were built by {built}. This machine has {libraries[0]} and {gpu}. "
        f"{_remedy(folder)}"
    )


def load_build(folder: Folder, library: Library, build: Build) -> Backend:
    device = Device()
    with device.current():
        return proven(folder, TensorRt(folder, library, build, device))


def _fits(build: Build, library: Library, gpu: Gpu) -> bool:
    same_gpu = build.gpu == str(gpu) if build.gpu else gpu.capability >= OLDEST_PORTABLE
    return same_gpu and (build.library, build.version) == (library.name, library.version)


def _remedy(folder: Folder) -> str:
    return f"Run `focus-run build {shlex.quote(str(folder.path))}`."
