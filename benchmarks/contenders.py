"""Other ways from a photo to an encoder's embeddings."""

from pathlib import Path

import torch
from PIL import Image

import focus_passes as passes
from benchmarks.common import Contender
from focus_export import reference
from focus_export.opening import source_of
from focus_export.staging import CPU_CHUNK, save_graph, with_windows
from focus_runtime.backends.openvino import compile_graph
from focus_runtime.backends.stages import image_feeds
from focus_runtime.images import read_image
from focus_runtime.manifest import EncoderManifest
from focus_runtime.masking import Masking
from focus_runtime.preprocessing import prepare


def eager(manifest: EncoderManifest, dtype: torch.dtype = torch.float32) -> Contender:
    """Fused attention wherever the method does not need the probabilities, and fp32 selection."""
    source, recipe = source_of(manifest, None), manifest.recipe
    family, model = source.family, source.load().model.to(dtype)
    processor = source.image_processor(manifest.most_tiles, manifest.max_pixels)
    masking = Masking.checked_by(recipe)

    def run(photo: Path) -> object:
        batch = processor(images=[Image.open(photo)], return_tensors="pt").to(dtype)
        return [  # a tile at a time is faster than one batch
            reference.encode_masked(family, model, tile, recipe, masking, None, torch.float32)
            for tile in family.inputs(batch)
        ]

    return run


def write_unmasked(manifest: EncoderManifest, path: Path) -> None:
    """One graph with no tap, cut, mask or gather."""
    source = source_of(manifest, None)
    graph = source.load().graph(source.image_processor())
    with_windows(graph, source.geometry)
    passes.gelu_as_sigmoid(graph)
    passes.lower_opset(graph)
    passes.loop_over_queries(graph, CPU_CHUNK)
    save_graph(graph, path)


def unmasked(manifest: EncoderManifest, path: Path, *, bf16: bool) -> Contender:
    """That graph, on our backend, precision and preprocessing."""
    request, shapes = compile_graph(path, bf16=bf16), manifest.shapes

    def run(photo: Path) -> object:
        tiles = prepare(read_image(photo), manifest.preprocessing, shapes.square_size)
        return [request.infer(image_feeds(shapes, tiles[[n]])) for n in range(len(tiles.pixels))]

    return run
