"""TensorRT, standard or RTX. An encoder's stages and its selection run as one CUDA graph."""

import mmap
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from focus_runtime.backends.base import Backend, TensorShapes
from focus_runtime.backends.gpu import GpuBackend
from focus_runtime.backends.gpu_decoder import GpuDecoder
from focus_runtime.cuda.device import Device, Gpu, Handle, find_gpu
from focus_runtime.errors import FocusError, UnavailableError
from focus_runtime.folder import Folder
from focus_runtime.manifest import Build, DecoderManifest, EncoderManifest
from focus_runtime.probe import proven
from focus_runtime.tensorrt_library import Library, find_libraries

OLDEST_PORTABLE = 80  # what a TensorRT-RTX engine built with no GPU runs on


class Engines:
    """A build's engines, each with a context whose scratch memory is the caller's to set."""

    def __init__(
        self, folder: Folder[Any], library: Library, build: Build, gpu: Gpu, *, captured: bool
    ) -> None:
        self.library = library
        self.contexts: list[Any] = []  # assigned before what they depend on, so released first
        self._configs: list[Any] = []
        self.engines: list[Any] = []
        self._runtime = library.module.Runtime(library.logger)
        for name in build.stages:
            # Mapped, so that a decoder's gigabytes need no copy in the host's memory.
            with (folder.path / name).open("rb") as file:
                plan = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            engine = self._runtime.deserialize_cuda_engine(plan)
            if engine is None:
                raise FocusError(f"{library} cannot load {name} on {gpu}. {_remedy(folder)}")
            self.engines.append(engine)
            self.contexts.append(self._create_context(engine, captured))

    def _create_context(self, engine: Any, captured: bool) -> Any:
        trt = self.library.module
        setting = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self.library.is_rtx:
            config = engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(setting)
            if captured:
                # By default RTX starts on generic kernels, which a CUDA graph would keep for good.
                eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
                config.dynamic_shapes_kernel_specialization_strategy = eager
            self._configs.append(setting := config)
        return self.call(engine.create_execution_context, setting)

    def bind(
        self,
        context: Any,
        inputs: Sequence[str],
        outputs: Sequence[str],
        shapes: TensorShapes,
        buffers: dict[str, Handle],
    ) -> None:
        for name in inputs:
            self.call(context.set_input_shape, name, shapes[name])
        for name in (*inputs, *outputs):
            self.call(context.set_tensor_address, name, int(buffers[name]))

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """TensorRT reports a failure by returning False or None."""
        result = method(*arguments)
        if result is None or result is False:
            raise FocusError(f"{self.library}: {method.__name__} failed; its message is above.")
        return result


class TensorRt(GpuBackend):
    name = "tensorrt"

    def __init__(
        self, folder: Folder[EncoderManifest], library: Library, build: Build, device: Device
    ) -> None:
        super().__init__(folder.manifest, str(library), device)
        self._trt = trt = Engines(folder, library, build, device.gpu, captured=self._captures)
        # The stages never overlap, so they share their scratch memory.
        size = max(engine.device_memory_size_v2 for engine in trt.engines)
        self._scratch = device.allocate(size)
        for context in trt.contexts:
            context.set_device_memory(int(self._scratch), size)

    def _bind(self, shapes: TensorShapes, buffers: dict[str, Handle]) -> None:
        for context, ports in zip(self._trt.contexts, self.ports, strict=True):
            self._trt.bind(context, *ports, shapes, buffers)

    def _enqueue(self, select: Callable[[], None] | None, *, replay: bool) -> None:
        stream, trt = int(self._device.stream), self._trt

        def work() -> None:
            trt.call(trt.contexts[0].execute_async_v3, stream)
            if select:
                select()
            trt.call(trt.contexts[1].execute_async_v3, stream)

        # The first run after a change of shape does work that cannot be captured.
        if replay and (self._graph is not None or self._capturable(stream)):
            self._replay(work)
        else:
            work()

    def _capturable(self, stream: int) -> bool:
        return not self._trt.library.is_rtx or all(
            context.is_stream_capturable(stream) for context in self._trt.contexts
        )


class TensorRtDecoder(GpuDecoder):
    name = "tensorrt"

    def __init__(
        self, folder: Folder[DecoderManifest], library: Library, build: Build, device: Device
    ) -> None:
        super().__init__(folder.manifest, str(library), device)
        self._trt = Engines(folder, library, build, device.gpu, captured=False)

    def _context(self, graph: str) -> Any:
        return self._trt.contexts[self.manifest.graphs.index(graph)]

    def _bind(self, graph: str, shapes: TensorShapes) -> None:
        context = self._context(graph)
        self._trt.bind(context, *self.ports[graph], shapes, self._buffers)
        # For these shapes, not the profile's largest. The graphs never overlap, so they share it.
        size = context.update_device_memory_size_for_shapes()
        context.set_device_memory(int(self._reserve("scratch", size)), size)

    def _enqueue(self, graph: str) -> None:
        self._trt.call(self._context(graph).execute_async_v3, int(self._device.stream))


def load(folder: Folder[Any]) -> Backend:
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


def load_build(folder: Folder[Any], library: Library, build: Build) -> Backend:
    device = Device()
    with device.current():
        if isinstance(folder.manifest, DecoderManifest):
            return proven(folder, TensorRtDecoder(folder, library, build, device))
        return proven(folder, TensorRt(folder, library, build, device))


def _fits(build: Build, library: Library, gpu: Gpu) -> bool:
    same_gpu = build.gpu == str(gpu) if build.gpu else gpu.capability >= OLDEST_PORTABLE
    # libfocus records all four numbers, and some releases' bindings give only three.
    same_version = library.version in (build.version, build.version.rpartition(".")[0])
    return same_gpu and same_version and build.library == library.name


def _remedy(folder: Folder[Any]) -> str:
    return f"Run `focus-run build {shlex.quote(str(folder.path))}`."
