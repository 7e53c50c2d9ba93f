"""Other ways from a photo to an encoder's embeddings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from PIL import Image

import focus_passes as passes
from benchmarks.common import Contender
from focus_export import reference
from focus_export.opening import source_of
from focus_export.staging import CPU_CHUNK, inclusive, save_graph, with_windows
from focus_runtime.backends.openvino import compile_graph, cpu_has_bf16
from focus_runtime.backends.sessions import cpu_session, session_runner
from focus_runtime.backends.stages import image_feeds
from focus_runtime.images import read_image
from focus_runtime.manifest import EncoderManifest
from focus_runtime.masking import Masking
from focus_runtime.preprocessing import prepare


class Torch:
    """transformers' own model and processor. A tile at a time is faster than one batch."""

    def __init__(self, manifest: EncoderManifest, dtype: torch.dtype = torch.float32) -> None:
        source, self._recipe, self._dtype = source_of(manifest, None), manifest.recipe, dtype
        self._family, self._model = source.family, source.load().model.to(dtype)
        self._processor = source.image_processor(manifest.most_tiles, manifest.max_pixels)
        self._has_windows = manifest.shapes.any_size is not None

    def masked(self, photo: Path) -> object:
        """Fused attention wherever the method needs no probabilities, and fp32 selection."""
        recipe = self._recipe
        options = recipe, Masking.checked_by(recipe), None, torch.float32
        return [
            reference.encode_masked(self._family, self._model, tile, *options)
            for tile in self._tiles(photo)
        ]

    def unmasked(self, photo: Path) -> object:
        return [reference.encode_stock(self._family, self._model, x) for x in self._tiles(photo)]

    def compile(self) -> "Torch":
        """Frozen and autotuned."""
        torch._inductor.config.freezing = torch._inductor.config.max_autotune = True
        layers, recipe = self._family.layers(self._model), self._recipe
        numbers = *inclusive(recipe.source_layers), *inclusive(recipe.focus_layers)
        compile_layers(layers, layers if self._has_windows else [layers[n] for n in numbers])
        return self

    def _tiles(self, photo: Path) -> list:
        batch = self._processor(images=[Image.open(photo)], return_tensors="pt")
        return self._family.inputs(batch.to(self._dtype))


def compile_layers(layers: Sequence[Any], hooked: Sequence[Any]) -> None:
    """Whole layers, or in those that the method hooks, the parts around the attention's core."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 9999
    for layer in layers:
        parts = [layer]
        if layer in hooked:
            attention = reference.attention_of(layer)
            parts = [x for x in (*layer.children(), *attention.children()) if x is not attention]
        for part in parts:
            part.compile(dynamic=False)


def write_unmasked(manifest: EncoderManifest, path: Path) -> None:
    """One graph with no tap, cut, mask or gather."""
    source = source_of(manifest, None)
    graph = source.load().graph(source.image_processor())
    with_windows(graph, source.geometry)
    passes.gelu_as_sigmoid(graph)
    passes.lower_opset(graph)
    passes.loop_over_queries(graph, CPU_CHUNK)
    save_graph(graph, path)


def plain_openvino(manifest: EncoderManifest, path: Path) -> Contender:
    """That graph, with our preprocessing, and in bf16 where the CPU has it."""
    return _on_tiles(manifest, compile_graph(path, bf16=cpu_has_bf16()).infer)


def plain_onnxruntime(manifest: EncoderManifest, path: Path) -> Contender:
    return _on_tiles(manifest, session_runner(cpu_session(path)))


def _on_tiles(manifest: EncoderManifest, infer: Contender) -> Contender:
    shapes = manifest.shapes

    def run(photo: Path) -> object:
        tiles = prepare(read_image(photo), manifest.preprocessing, shapes.square_size)
        return [infer(image_feeds(shapes, tiles[[n]])) for n in range(len(tiles.pixels))]

    return run
