"""The decoder pipeline's tensors: which graph takes and gives each, and its shape."""

from dataclasses import dataclass

from focus_runtime.backends.base import Ports, TensorShapes
from focus_runtime.manifest import IMAGE_TOKENIZER, SAMPLER, DecoderManifest

CARRIED = {"next_ids": "ids", "next_rows": "rows", "next_total": "total"}  # into the next step


@dataclass(frozen=True)
class Sizes:
    """The axes that change from run to run."""

    batch: int = 1
    length: int = 1
    rows: int = 1
    copies: int = 1
    fresh: int = 1  # positions that a step computes
    cached: int = 1  # and that it takes from the cache; 1, unused, in a step that computes all
    record: int = 1  # and that it gives for the cache
    height: int = 0
    width: int = 0


def cache_names(layers: int) -> dict[str, str]:
    """The input for each layer's keys and then its values, and the output that fills it."""
    return {f"cache_{number}": f"recorded_{number}" for number in range(2 * layers)}


def graph_ports(manifest: DecoderManifest, graph: str) -> Ports:
    if graph == IMAGE_TOKENIZER:
        return Ports(("pixels",), ("codes", "latents"))
    if graph == SAMPLER:
        inputs = ("logits", "ids", "rows", "counts", "temperature", "noise", "total")
        return Ports(inputs + ("threshold",) * manifest.decodes_fast, tuple(CARRIED))
    plain = Ports(
        ("ids", "present", "answer", "shift", "rows", "guidance"), ("logits", "activations")
    )
    if not manifest.decodes_fast:
        return plain
    caches = cache_names(manifest.shapes.layers)
    return Ports(
        (*plain.inputs, "start", "fresh", "record", *caches), (*plain.outputs, *caches.values())
    )


def tensor_shapes(manifest: DecoderManifest, graph: str, sizes: Sizes) -> TensorShapes:
    model, batch, rows = manifest.shapes, sizes.batch, sizes.rows
    shapes: TensorShapes = {
        **dict.fromkeys(("ids", "present", "answer"), (batch, sizes.length)),
        **dict.fromkeys(("counts", "total", "start"), (batch,)),
        "shift": model.shift,
        "rows": (rows, batch),
        "guidance": (sizes.copies,),
        "logits": (batch, rows, model.vocabulary),
        "activations": (batch, model.layers, model.heads * model.head_size),
        **dict.fromkeys(("temperature", "threshold"), (1,)),
        "fresh": (sizes.fresh,),
        "record": (sizes.record,),
        "noise": (rows, model.draws),
    }
    for cache, recorded in cache_names(model.layers).items():
        for name, positions in ((cache, sizes.cached), (recorded, sizes.record)):
            shapes[name] = (sizes.copies * batch, model.heads, positions, model.head_size)
    if image := manifest.image_tokenizer:
        shapes["pixels"] = (sizes.height, sizes.width, 3)
        shapes["codes"] = (sizes.height // image.stride, sizes.width // image.stride)
        shapes["latents"] = (image.channels, *shapes["codes"])
    inputs, outputs = graph_ports(manifest, graph)
    return {name: shapes[CARRIED.get(name, name)] for name in (*inputs, *outputs)}


def profile(manifest: DecoderManifest, graph: str) -> list[TensorShapes]:
    """The least, the usual and the largest shapes that an engine is built for."""
    model, image = manifest.shapes, manifest.image_tokenizer
    stride = image.stride if image else 1
    sizes = image.preprocessing.sizes if image else ((0, 0),)
    width, height = min(sizes, key=lambda size: abs(size[0] - size[1]))
    usual_length = min(width * height // stride**2 + 256, model.max_length)
    longest_side = max(map(max, sizes))
    most = model.max_length
    limits = [
        Sizes(height=2 * stride, width=2 * stride),
        Sizes(1, usual_length, min(128, model.max_block), 1, usual_length, 1, 1, height, width),
        Sizes(model.max_batch, most, model.max_block, 2, most, most, most, *[longest_side] * 2),
    ]
    shapes = [tensor_shapes(manifest, graph, limit) for limit in limits]
    return [{name: each[name] for name in graph_ports(manifest, graph).inputs} for each in shapes]
