"""The tensors of an encoder's two stages. docs/engine-folder.md says what each means."""

import math

import numpy as np

from focus_runtime.backends.base import Ports, TensorShapes
from focus_runtime.manifest import FORMAT_VERSION, EncoderManifest, Recipe, Shapes
from focus_runtime.masking import Masking
from focus_runtime.preprocessing import Tiles
from focus_runtime.selection import all_slots

HIDDEN = -30000.0  # an offset that hides a token, and still fits fp16
USUAL_SIDE = 40  # in patches: about a VGA photo, which engines for any size are tuned for

Feeds = dict[str, np.ndarray]


def stage_ports(
    shapes: Shapes, recipe: Recipe, format_version: int = FORMAT_VERSION
) -> tuple[Ports, Ports]:
    layout = ("grid", "windows") if shapes.any_size else ()
    first = Ports(("pixels", *layout), ("features", "importance"))
    if format_version == 1:
        return first, Ports(("features", "slots"), ("embeddings", "total"))
    hiding = ("offset", "importance" if layout else "keys")
    inputs = ("features", "slots", "invert", *(() if recipe.averages_values else hiding))
    return first, Ports((*inputs, *layout), ("embeddings", "total", "keep"))


def image_feeds(shapes: Shapes, tiles: Tiles) -> Feeds:
    """Stage 1's inputs."""
    feeds = {"pixels": np.ascontiguousarray(tiles.pixels)}
    if shapes.any_size:
        feeds["grid"] = np.array(tiles.grid, np.int32)
        windows = window_count(tiles.grid, shapes.any_size.window)
        feeds["windows"] = np.arange(windows, dtype=np.int32)
    return feeds


def masking_feeds(masking: Masking, tiles: int, tokens: int) -> Feeds:
    """Without `keys` among them, `slots` serves as that too."""
    offset = HIDDEN if masking.logit_shift is None else masking.logit_shift
    feeds = {"invert": np.array([masking.invert], bool), "offset": np.array([offset], np.float32)}
    return feeds if masking.is_plain else feeds | {"keys": all_slots(tiles, tokens)}


def stand_in_features(masking: Masking, tiles: int, tokens: int, *, has_cls: bool) -> np.ndarray:
    """With these for features, DPP selection goes by importance alone: a zero vector is spent."""
    features = np.zeros((tiles, tokens, 1), np.float32)
    features[:, 0] = has_cls and masking.strategy == "value-mean"  # which never drops CLS
    return features


def window_count(grid: tuple[int, int], window: int) -> int:
    return math.prod(-(-side // window) for side in grid)


def tensor_shapes(
    shapes: Shapes, tiles: int, tokens: int, kept: int, keys: int, windows: int
) -> TensorShapes:
    side = shapes.square_size
    return {
        "pixels": (tiles, *([tokens] if shapes.any_size else []), side, side, 3),
        "grid": (2,),
        "windows": (windows,),
        "features": (tiles, tokens, shapes.width),
        "stand_in": (tiles, tokens, 1),
        "importance": (tiles, tokens),
        "slots": (tiles, kept),
        "keys": (tiles, keys),
        "invert": (1,),
        "offset": (1,),
        "embeddings": (tiles, shapes.outputs_for(tokens), shapes.output_width),
        "total": (tiles,),
        "keep": (tiles, tokens),
    }


def largest_shapes(shapes: Shapes) -> TensorShapes:
    tokens, windows = shapes.tokens, shapes.any_size.max_windows if shapes.any_size else 1
    return tensor_shapes(shapes, shapes.max_batch, tokens, tokens, tokens, windows)


def profile(manifest: EncoderManifest, graph: str) -> list[TensorShapes]:
    """The least, the usual and the largest shapes that an engine is built for."""
    shapes = manifest.shapes
    least = usual = shapes.tokens
    windows = 1
    if shapes.any_size:
        least, usual = shapes.patches_per_side**2, min(USUAL_SIDE**2, shapes.tokens)
        windows = -(-usual // shapes.any_size.window**2)
    kept = min(Masking.checked_by(manifest.recipe).count(usual) + shapes.has_cls, usual)
    tiles = min(manifest.most_tiles, shapes.max_batch)
    limits = [
        tensor_shapes(shapes, 1, least, 1, 1, 1),
        tensor_shapes(shapes, tiles, usual, kept, kept, windows),
        largest_shapes(shapes),
    ]
    ports = stage_ports(shapes, manifest.recipe, manifest.format_version)
    names = ports[manifest.graphs.index(graph)].inputs
    return [{name: limit[name] for name in names} for limit in limits]
