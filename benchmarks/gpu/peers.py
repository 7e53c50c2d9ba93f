"""transformers' encoders on a GPU, compiled, with the method and without it.

The reference takes a tile at a time and waits for each pick, which would be too easy to beat.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize, scaled_dot_product_attention

from benchmarks.contenders import compile_layers
from benchmarks.gpu.models import TYPES
from focus_export import reference
from focus_export.opening import source_of
from focus_export.staging import inclusive
from focus_runtime import Encoder
from focus_runtime.backends.stages import HIDDEN
from focus_runtime.cuda.device import Device
from focus_runtime.masking import Masking
from focus_runtime.torch_graphs import on_gpu


@torch.compile(dynamic=False)
def pick(kernel: Tensor, factor: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    gain, token = gains.max(1, keepdim=True)
    earlier = (factor.take_along_dim(token[:, None], 2) * factor).sum(1)
    row = (kernel.take_along_dim(token[:, None], 1)[:, 0] - earlier) / gain.sqrt()
    return row, (gains - row.square()).scatter(1, token, -torch.inf)


def select(importance: Tensor, features: Tensor, count: int) -> Tensor:
    scaled = importance[..., None] * normalize(features.float(), dim=2)
    kernel, gains = scaled @ scaled.mT, importance.square()
    factor = kernel.new_zeros(len(gains), count, gains.shape[1])
    for step in range(count):
        factor[:, step], gains = pick(kernel, factor, gains)
    return gains.isneginf()


@torch.compile(dynamic=False)
def tapped(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    weights = (query @ key.mT * scale).softmax(-1)
    return weights @ value, weights.sum(2, dtype=torch.float32).mean(1)


class Peer:
    """Call it to run all tiles as one batch, from normalised pixels on the device."""

    def __init__(self, engine: Encoder, images: list[Image.Image], *, masked: bool) -> None:
        source, self._recipe = source_of(engine.manifest, None), engine.recipe
        dtype, self._geometry = TYPES[engine.backend.precision], source.geometry
        self._family, self._model = source.family, source.load().model
        batch = source.image_processor()(images=images, return_tensors="pt").to(dtype)
        self._tiles = len(self._family.inputs(batch))
        self.order = reference.TokenOrder(self._family, self._model, batch).to_rows
        self._inputs = {
            name: x.to(on_gpu.GPU) for name, x in batch.items() if name != "num_patches"
        }
        layers = self._family.layers(self._model.to(on_gpu.GPU, dtype))
        for dead in layers[self._geometry.live_depth :]:  # export drops these too
            dead.forward = lambda hidden, *_, **__: hidden
        self._source, self._focus = (
            [layers[n] for n in inclusive(span) if masked]
            for span in (self._recipe.source_layers, self._recipe.focus_layers)
        )
        compile_layers(layers, layers if self._geometry.window else self._source + self._focus)
        self._device = Device()
        self._stream = torch.cuda.ExternalStream(int(self._device.stream), on_gpu.GPU)
        self._work: Callable[[], object] = self._encode
        self()
        if not self._geometry.window:  # transformers reads the windows' lengths on the host
            with self._device.current(), torch.cuda.stream(self._stream):
                self._work = on_gpu.capture(self._encode).replay
        self.name = ("the method" if masked else "unmasked") + " under torch.compile"
        self.name += "" if self._geometry.window else " with CUDA graphs"

    def __call__(self) -> None:
        with self._device.current(), torch.cuda.stream(self._stream):
            self._work()
            self._device.synchronize()

    def _encode(self) -> None:
        received: list[Tensor] = []

        def record(query: Tensor, key: Tensor, value: Tensor, scale: float, _: slice) -> Tensor:
            mixed, sums = tapped(query, key, value, scale)
            received.append(sums)
            return mixed

        def decide(_module: Any, _inputs: Any, hidden: Tensor) -> None:
            importance = torch.cat(received, 1).view(self._tiles, len(self._source), -1).mean(1)
            count = Masking.checked_by(self._recipe).count(importance.shape[1])
            self.keep = select(importance, hidden.view(*importance.shape, -1), count)
            self.keep[:, 0] |= self._geometry.has_cls
            self._bias = (~self.keep[:, None, None] * HIDDEN).to(hidden.dtype)

        def hide(query: Tensor, key: Tensor, value: Tensor, scale: float, span: slice) -> Tensor:
            bias = self._bias[..., span].clone()  # fused attention needs an aligned address
            return scaled_dot_product_attention(query, key, value, bias, scale=scale)

        with ExitStack() as hooks:
            for layers, attend in ((self._source, record), (self._focus, hide)):
                for layer in layers:
                    hooks.enter_context(reference._attending(reference.attention_of(layer), attend))
            for layer in self._source[-1:]:
                hooks.enter_context(layer.register_forward_hook(decide))
            reference.encode_stock(self._family, self._model, self._inputs)
