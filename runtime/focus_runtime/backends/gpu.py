"""What the GPU backends share: one stream, one set of device buffers, and the selection kernel.

A run uploads the pixels, enqueues stage 1, selection and stage 2, and downloads the results.
Nothing is copied or waited for in between.
"""

import math
from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from focus_runtime.backends.base import Backend, Outputs, precision_as_written
from focus_runtime.cuda.device import Device, Handle
from focus_runtime.cuda.dlpack import DeviceArray
from focus_runtime.cuda.dpp import DppKernel
from focus_runtime.manifest import Manifest, Shapes

INPUTS = (("pixels",), ("features", "slots"))
OUTPUTS = (("features", "importance"), ("embeddings", "total"))

TensorShapes = dict[str, tuple[int, ...]]


def tensor_shapes(shapes: Shapes, tiles: int, kept: int) -> TensorShapes:
    return {
        "pixels": (tiles, shapes.tile_size, shapes.tile_size, 3),
        "features": (tiles, shapes.tokens, shapes.width),
        "importance": (tiles, shapes.tokens),
        "slots": (tiles, kept),
        "embeddings": (tiles, shapes.output_tokens, shapes.output_width),
        "total": (tiles,),
    }


def tensor_type(name: str) -> type[np.generic]:
    types: dict[str, type[np.generic]] = {"pixels": np.uint8, "slots": np.int32}
    return types.get(name, np.float32)


class GpuBackend(Backend):
    """Construct inside `with device.current()`."""

    def __init__(self, manifest: Manifest, library: str, device: Device) -> None:
        shapes = manifest.shapes
        precision = precision_as_written(manifest)
        super().__init__(manifest, library, str(device.gpu), precision, shapes.max_batch)
        self._device = device
        self._buffers = {
            name: device.allocate(math.prod(shape) * np.dtype(tensor_type(name)).itemsize)
            for name, shape in tensor_shapes(shapes, shapes.max_batch, shapes.tokens).items()
        }
        self._kernel = DppKernel(device, shapes.max_batch, shapes.tokens, shapes.width)
        self._last_run: object = None
        self._graph: Handle | None = None

    @abstractmethod
    def _set_shapes(self, shapes: TensorShapes) -> None:
        """Prepare both stages to run on the buffers with these shapes."""

    @abstractmethod
    def _enqueue(self, select: Callable[[], None] | None, *, repeated: bool) -> None:
        """Enqueue stage 1, `select` and stage 2. A `repeated` run is shaped like the one before."""

    def _run_batch(self, pixels: np.ndarray, count: int | None, outputs: Outputs) -> None:
        device, buffers = self._device, self._buffers
        tiles, kept = outputs.slots.shape

        def select() -> None:
            assert count is not None
            tensors = (buffers["importance"], buffers["features"], buffers["slots"])
            self._kernel.enqueue(*tensors, tiles=tiles, count=count, has_cls=self.shapes.has_cls)

        with device.current():
            repeated = self._last_run == (tiles, kept, count)
            self._last_run = None  # a run that fails leaves nothing to repeat
            if not repeated:
                self._graph = None
                self._set_shapes(tensor_shapes(self.shapes, tiles, kept))
            try:
                device.upload(buffers["pixels"], pixels)
                if count is None:
                    device.upload(buffers["slots"], outputs.slots)
                self._enqueue(None if count is None else select, repeated=repeated)
                for name, array in vars(outputs).items():
                    if isinstance(array, DeviceArray):
                        device.copy(array.address, buffers[name], array.nbytes)
                    else:
                        device.download(array, buffers[name])
            finally:
                device.synchronize()
            self._last_run = (tiles, kept, count)

    def _replay(self, work: Callable[[], None]) -> None:
        """Run `work` as a CUDA graph. Only the newest is kept: a change of shape outdates it."""
        if self._graph is None:
            self._graph = self._device.capture(work)
        self._device.replay(self._graph)

    def _device_array(self, shape: tuple[int, ...]) -> DeviceArray:
        with self._device.current():
            return DeviceArray.over(self._device.allocate(4 * math.prod(shape)), shape)
