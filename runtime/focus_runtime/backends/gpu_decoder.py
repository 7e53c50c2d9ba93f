"""A decoder on a GPU: one stream, and a buffer for each tensor that grows when it has to.

Steps are enqueued back to back. The host waits only to read a tensor, or to change a shape.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from focus_runtime.backends.base import TensorShapes, precision_as_written, tensor_type
from focus_runtime.backends.decoder import DecoderBackend
from focus_runtime.backends.on_device import OnDevice
from focus_runtime.cuda.device import Device, Handle
from focus_runtime.decoding.tensors import CARRIED
from focus_runtime.manifest import DECODER, DecoderManifest


class GpuDecoder(DecoderBackend, OnDevice):
    """Construct inside `with device.current()`."""

    # For so few rows the LM head's time is that of reading its weights, so a wait gains nothing.
    row_multiple = 128

    def __init__(self, manifest: DecoderManifest, library: str, device: Device) -> None:
        precision, max_batch = precision_as_written(manifest), manifest.shapes.max_batch
        super().__init__(manifest, library, str(device.gpu), precision, max_batch)
        self._device = device
        self._buffers: dict[str, Handle] = {}
        self._capacities: dict[str, int] = {}
        self._shapes: TensorShapes = {}
        self._bound: dict[str, TensorShapes] = {}

    @abstractmethod
    def _bind(self, graph: str, shapes: TensorShapes) -> None:
        """Prepare a graph to run on the buffers with these shapes. The stream is idle."""

    @abstractmethod
    def _enqueue(self, graph: str) -> None: ...

    @contextmanager
    def turn(self) -> Iterator[None]:
        with super().turn(), self._device.current():
            try:
                yield
            finally:
                self._device.synchronize()

    def read(self, name: str) -> np.ndarray:
        array = np.empty(self._shapes[name], tensor_type(name))
        self._device.download(array, self._buffers[name])
        self._device.synchronize()
        return array

    def _write(self, name: str, array: np.ndarray) -> None:
        self._device.upload(self._reserve(name, array.nbytes), array)

    def _swap(self, cache: str, recorded: str) -> None:
        self._bound.pop(DECODER, None)
        buffers, sizes = self._buffers, self._capacities
        buffers[cache], buffers[recorded] = buffers[recorded], buffers[cache]
        sizes[cache], sizes[recorded] = sizes[recorded], sizes[cache]

    def _run(self, graph: str, shapes: TensorShapes) -> None:
        if self._bound.get(graph) != shapes:
            self._device.synchronize()
            self._bound.pop(graph, None)
            for name in self.ports[graph].outputs:
                self._reserve(name, _bytes(name, shapes))
            self._bind(graph, shapes)
            self._bound[graph] = shapes
        self._shapes.update(shapes)
        self._enqueue(graph)
        for name in self.ports[graph].outputs:
            if name in CARRIED:
                target = int(self._buffers[CARRIED[name]])
                self._device.copy(target, self._buffers[name], _bytes(name, shapes))

    def _reserve(self, name: str, size: int) -> Handle:
        """A buffer of at least `size` bytes. One that grows loses its contents and its address."""
        if size > self._capacities.get(name, -1):
            self._device.synchronize()
            self._bound.clear()
            self._capacities.pop(name, None)
            self._buffers.pop(name, None)  # freed first, as memory may be short
            self._buffers[name] = self._device.allocate(size)
            self._capacities[name] = size
        return self._buffers[name]


def _bytes(name: str, shapes: TensorShapes) -> int:
    return math.prod(shapes[name]) * np.dtype(tensor_type(name)).itemsize
