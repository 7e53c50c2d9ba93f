"""An encoder on a GPU: one stream, one set of device buffers, and the selection kernel.

A run uploads the pixels, enqueues stage 1, selection and stage 2, and downloads the results.
Nothing is copied or waited for in between.
"""

import math
from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from focus_runtime.backends.base import TensorShapes, precision_as_written, tensor_type
from focus_runtime.backends.encoder import EncoderBackend, Outputs
from focus_runtime.cuda.device import Device, Handle
from focus_runtime.cuda.dlpack import DeviceArray
from focus_runtime.cuda.dpp import DppKernel
from focus_runtime.manifest import EncoderManifest, Shapes
from focus_runtime.selection import kept_count

INPUTS = (("pixels",), ("features", "slots"))
OUTPUTS = (("features", "importance"), ("embeddings", "total"))


def tensor_shapes(shapes: Shapes, tiles: int, kept: int) -> TensorShapes:
    return {
        "pixels": (tiles, shapes.tile_size, shapes.tile_size, 3),
        "features": (tiles, shapes.tokens, shapes.width),
        "importance": (tiles, shapes.tokens),
        "slots": (tiles, kept),
        "embeddings": (tiles, shapes.output_tokens, shapes.output_width),
        "total": (tiles,),
    }


def profile(manifest: EncoderManifest, graph: str) -> list[TensorShapes]:
    """The least, the usual and the largest shapes that an engine is built for."""
    shapes = manifest.shapes
    usual_kept = min(
        kept_count(manifest.recipe.ratio, shapes.tokens) + shapes.has_cls, shapes.tokens
    )
    usual_tiles = min(manifest.most_tiles, shapes.max_batch)
    limits = [(1, 1), (usual_tiles, usual_kept), (shapes.max_batch, shapes.tokens)]
    names = INPUTS[manifest.graphs.index(graph)]
    return [{name: tensor_shapes(shapes, *limit)[name] for name in names} for limit in limits]


class GpuBackend(EncoderBackend):
    """Construct inside `with device.current()`."""

    def __init__(self, manifest: EncoderManifest, library: str, device: Device) -> None:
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
