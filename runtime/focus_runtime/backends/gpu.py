"""An encoder on a GPU: one stream, one set of device buffers, and the selection kernel.

A run uploads the pixels, enqueues stage 1, selection and stage 2, and downloads the results.
Nothing is copied or waited for in between.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from focus_runtime.backends.base import TensorShapes, precision_as_written, tensor_type
from focus_runtime.backends.encoder import EncoderBackend
from focus_runtime.backends.on_device import OnDevice
from focus_runtime.backends.stages import Feeds, largest_shapes, tensor_shapes
from focus_runtime.cuda.device import Device, Handle, SpoiltCaptureError
from focus_runtime.cuda.dlpack import DeviceArray
from focus_runtime.cuda.dpp import DppKernel
from focus_runtime.manifest import EncoderManifest


class GpuBackend(EncoderBackend, OnDevice):
    """Construct inside `with device.current()`."""

    def __init__(self, manifest: EncoderManifest, library: str, device: Device) -> None:
        shapes = manifest.shapes
        precision = precision_as_written(manifest)
        super().__init__(manifest, library, str(device.gpu), precision, shapes.max_batch)
        self._device = device
        self._buffers = {
            name: device.allocate(math.prod(shape) * np.dtype(tensor_type(name)).itemsize)
            for name, shape in largest_shapes(shapes).items()
        }
        self._kernel = DppKernel(device, shapes.max_batch, shapes.tokens, shapes.width)
        self._captures = shapes.any_size is None  # the others' graphs have loops
        self._last_run: object = None
        self._graph: Handle | None = None

    @abstractmethod
    def _bind(self, shapes: TensorShapes, buffers: dict[str, Handle]) -> None:
        """Prepare both stages to run on these buffers with these shapes."""

    @abstractmethod
    def _enqueue(self, select: Callable[[], None] | None, *, replay: bool) -> None:
        """Enqueue stage 1, `select` and stage 2. To `replay`, the run before was shaped alike."""

    def _run_batch(self, feeds: Feeds, count: int | None, wanted: dict[str, Any]) -> None:
        device, has_cls = self._device, self.shapes.has_cls
        tiles, tokens = wanted["importance"].shape
        kept = count + has_cls if count else feeds["slots"].shape[1]
        keys = tokens if "keys" in feeds else kept
        shapes = tensor_shapes(
            self.shapes, tiles, tokens, kept, keys, len(feeds.get("windows", ()))
        )
        buffers = self._buffers | ({} if "keys" in feeds else {"keys": self._buffers["slots"]})
        features = "stand_in" if "stand_in" in feeds else "features"

        def select() -> None:
            self._ended("stage 1")
            if count:
                tensors = (buffers["importance"], buffers[features], buffers["slots"])
                self._kernel.enqueue(*tensors, shape=shapes[features], count=count, has_cls=has_cls)
                self._ended("selection")

        run = (shapes, count, set(feeds))
        with device.current():
            repeated = self._last_run == run
            self._last_run = None  # a run that fails leaves nothing to repeat
            if not repeated:
                self._graph = None
                self._bind(shapes, buffers)
            try:
                for name, array in feeds.items():
                    device.upload(buffers[name], array)
                replay = repeated and self._captures and not self.watcher
                self._enqueue(select if count or self.watcher else None, replay=replay)
                for name, array in wanted.items():
                    if isinstance(array, DeviceArray):
                        device.copy(array.address, buffers[name], array.nbytes)
                    else:
                        device.download(array, buffers[name])
            finally:
                device.synchronize()
            self._last_run = run

    def _replay(self, work: Callable[[], None]) -> None:
        """Run `work` as a CUDA graph. Only the newest is kept: a change of shape outdates it."""
        if self._graph is None:
            try:
                self._graph = self._device.capture(work)
            except SpoiltCaptureError:  # nothing has run, and the next call captures again
                work()
                return
        self._device.replay(self._graph)

    def _device_array(self, shape: tuple[int, ...]) -> DeviceArray:
        with self._device.current():
            return DeviceArray.over(self._device.allocate(4 * math.prod(shape)), shape)
