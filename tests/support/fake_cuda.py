"""A strict stand-in for `cuda.bindings.driver`. Kernels run through cuda_shim.cpp.

Work is queued and runs only at a synchronisation, device memory starts as NaNs between guards, and
every call must suit the real binding's parameters.
"""

import contextlib
import ctypes
import functools
import gc
import inspect
import itertools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from cuda.bindings import driver as real

from focus_runtime.cuda import dpp

OK = real.CUresult.CUDA_SUCCESS
GUARD = 256
POISON = 0xFF

try:
    HAS_DRIVER = bool(real.cuDriverGetVersion())
except RuntimeError:
    HAS_DRIVER = False


@functools.cache
def shim(architecture):
    with tempfile.TemporaryDirectory() as folder:
        flags = "-O2 -std=c++17 -shared -fPIC -U_FORTIFY_SOURCE -fno-strict-aliasing"
        warnings = "-Wall -Werror -Wno-unknown-pragmas"
        library = Path(folder, f"shim{architecture}.so")
        source = Path(__file__).with_name("cuda_shim.cpp")
        command = ["g++", *flags.split(), *warnings.split(), f"-D__CUDA_ARCH__={architecture}"]
        subprocess.run([*command, f'-DKERNELS="{dpp.SOURCE}"', source, "-o", library], check=True)
        loaded = ctypes.CDLL(library)
    loaded.launch.restype = ctypes.c_bool
    return loaded


def convert_arguments(function, arguments):
    """The real binding does that before it looks for the driver, and fails to find it."""
    gc.disable()  # it looks under a lock, on which a collected handle's release would deadlock
    try:
        with contextlib.suppress(RuntimeError):
            function(*arguments)
    finally:
        gc.enable()


def binding(method):
    """Checks the call against the real function, and returns as that does."""
    name = method.__name__
    function = getattr(real, name)

    @functools.wraps(method)
    def call(self, *arguments):
        inspect.signature(function).bind(*arguments)
        if not HAS_DRIVER:
            convert_arguments(function, arguments)
        assert self.depth or name.startswith(("cuInit", "cuDevice", "cuCtx")), f"{name}: no context"
        result = method(self, *arguments)
        if isinstance(result, real.CUresult):
            return result, None
        return (OK,) if result is None else (OK, result)

    return call


class FakeDriver:
    CUdevice_attribute = real.CUdevice_attribute
    CUstream_flags = real.CUstream_flags
    CUstreamCaptureMode = real.CUstreamCaptureMode

    def __init__(self, name="Test GPU", capability=86):
        self.name, self.capability = name, capability
        self.shim = shim(800 if capability >= 80 else 750)
        self.depth = 0  # of pushed contexts
        self.log = []  # of what the host asked for
        self.memory, self.objects = {}, {}
        self.capturing = None
        self.spoils_captures = False  # as another thread's wait for the whole GPU does
        self._handles = itertools.count(0x1000, 0x10)

    def view(self, address, shape, dtype=np.uint8):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        for start, block in self.memory.items():
            offset = int(address) - start + GUARD
            if offset >= GUARD and offset + size <= len(block) - GUARD:
                return block[offset : offset + size].view(dtype).reshape(shape)
        raise AssertionError(f"{size} bytes at {int(address):#x} are not within one allocation")

    def enqueue(self, stream, label, work):
        assert self.depth, f"{label}: no context"
        self.log.append(label)
        (self.objects[int(stream)] if self.capturing is None else self.capturing).append(work)

    def _create(self, kind, content):
        self.objects[handle := next(self._handles)] = content
        return kind(handle)

    @binding
    def cuInit(self, flags):
        assert flags == 0

    @binding
    def cuDeviceGet(self, ordinal):
        return real.CUdevice(ordinal)

    @binding
    def cuDeviceGetAttribute(self, attribute, device):
        major, minor = divmod(self.capability, 10)
        return {"MAJOR": major, "MINOR": minor}[attribute.name.rpartition("_")[2]]

    @binding
    def cuDeviceGetName(self, length, device):
        return self.name.encode() + b"\0".ljust(length - len(self.name))

    @binding
    def cuDevicePrimaryCtxRetain(self, device):
        return real.CUcontext(1)

    @binding
    def cuCtxPushCurrent(self, context):
        self.depth += 1

    @binding
    def cuCtxPopCurrent(self):
        self.depth -= 1
        return real.CUcontext(1)

    @binding
    def cuStreamCreate(self, flags):
        return self._create(real.CUstream, [])

    @binding
    def cuStreamDestroy(self, stream):
        del self.objects[int(stream)]

    @binding
    def cuStreamSynchronize(self, stream):
        assert self.capturing is None
        self.log.append("wait")
        queue = self.objects[int(stream)]
        while queue:
            queue.pop(0)()
        for block in self.memory.values():
            assert (block[:GUARD] == POISON).all() and (block[-GUARD:] == POISON).all()

    @binding
    def cuMemAlloc(self, size):
        assert size > 0 and self.capturing is None
        self.log.append("allocate")
        block = np.full(size + 2 * GUARD, POISON, np.uint8)
        self.memory[block.ctypes.data + GUARD] = block
        return real.CUdeviceptr(block.ctypes.data + GUARD)

    def cuMemGetInfo(self):
        inspect.signature(real.cuMemGetInfo).bind()
        assert self.depth
        return OK, 2**33 - sum(map(len, self.memory.values())), 2**33

    @binding
    def cuMemFree(self, address):
        del self.memory[int(address)]

    @binding
    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        data = np.frombuffer(ctypes.string_at(source, size), np.uint8)

        def run():
            assert ctypes.string_at(source, size) == data.tobytes(), "changed before it was read"
            np.copyto(self.view(target, size), data)

        self.enqueue(stream, "upload", run)

    @binding
    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.enqueue(
            stream,
            "download",
            lambda: ctypes.memmove(target, self.view(source, size).ctypes.data, size),
        )

    @binding
    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self.enqueue(
            stream, "copy", lambda: np.copyto(self.view(target, size), self.view(source, size))
        )

    @binding
    def cuModuleLoadData(self, image):
        assert image.startswith(b"\x7fELF")
        return self._create(real.CUmodule, image)

    @binding
    def cuModuleUnload(self, module):
        del self.objects[int(module)]

    @binding
    def cuModuleGetFunction(self, module, name):
        assert b".text." + name + b"\0" in self.objects[int(module)]
        return self._create(real.CUfunction, name.decode())

    @binding
    def cuLaunchKernel(
        self, kernel, blocks, tiles, z, threads, y, z2, shared, stream, params, extra
    ):
        assert (z, y, z2, shared, extra) == (1, 1, 1, 0, 0)
        assert blocks > 0 and 0 < tiles <= 65535 and threads in range(32, 1025, 32)
        assert self.shim.selection_size() == ctypes.sizeof(dpp._Selection)
        first, second = (ctypes.c_void_p * 2).from_address(params)
        selection = ctypes.string_at(first, self.shim.selection_size())
        step = ctypes.c_int.from_address(second).value
        name = self.objects[int(kernel)]

        def run():
            entry = getattr(self.shim, name)
            assert self.shim.launch(entry, blocks, tiles, threads, selection, step), "barrier"

        self.enqueue(stream, "kernel", run)

    @binding
    def cuStreamBeginCapture(self, stream, mode):
        assert self.capturing is None and int(stream) in self.objects
        self.log.append("capture")
        self.capturing = []

    @binding
    def cuStreamEndCapture(self, stream):
        captured, self.capturing = self.capturing, None
        if self.spoils_captures:
            return real.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        return self._create(real.CUgraph, captured)

    @binding
    def cuGraphInstantiate(self, graph, flags):
        return self._create(real.CUgraphExec, list(self.objects[int(graph)]))

    @binding
    def cuGraphDestroy(self, graph):
        del self.objects[int(graph)]

    @binding
    def cuGraphExecDestroy(self, graph):
        del self.objects[int(graph)]

    @binding
    def cuGraphLaunch(self, graph, stream):
        captured = self.objects[int(graph)]
        self.enqueue(stream, "graph", lambda: [work() for work in captured])
