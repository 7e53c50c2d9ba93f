"""The decoder pipeline's tensors: which graph takes and gives each, and its shape."""

from dataclasses import dataclass

from focus_runtime.backends.base import TensorShapes
from focus_runtime.manifest import DECODER, IMAGE_TOKENIZER, SAMPLER, DecoderManifest

INPUTS = {
    IMAGE_TOKENIZER: ("pixels",),
    DECODER: ("ids", "present", "answer", "shift", "rows", "guidance"),
    SAMPLER: ("logits", "ids", "rows", "counts", "temperature", "noise", "total"),
}
OUTPUTS = {
    IMAGE_TOKENIZER: ("codes", "latents"),
    DECODER: ("logits", "activations"),
    SAMPLER: ("next_ids", "next_rows", "next_total"),
}
CARRIED = {"next_ids": "ids", "next_rows": "rows", "next_total": "total"}  # into the next step


@dataclass(frozen=True)
class Sizes:
    """The axes that change from run to run."""

    batch: int = 1
    length: int = 1
    rows: int = 1
    copies: int = 1
    height: int = 0
    width: int = 0


def tensor_shapes(manifest: DecoderManifest, graph: str, sizes: Sizes) -> TensorShapes:
    model, batch, rows = manifest.shapes, sizes.batch, sizes.rows
    shapes: TensorShapes = {
        **dict.fromkeys(("ids", "present", "answer"), (batch, sizes.length)),
        **dict.fromkeys(("counts", "total"), (batch,)),
        "shift": model.shift,
        "rows": (rows, batch),
        "guidance": (sizes.copies,),
        "logits": (batch, rows, model.vocabulary),
        "activations": (batch, model.layers, model.heads * model.head_size),
        "temperature": (1,),
        "noise": (rows, model.draws),
    }
    if image := manifest.image_tokenizer:
        shapes["pixels"] = (sizes.height, sizes.width, 3)
        shapes["codes"] = (sizes.height // image.stride, sizes.width // image.stride)
        shapes["latents"] = (image.channels, *shapes["codes"])
    return {name: shapes[CARRIED.get(name, name)] for name in (*INPUTS[graph], *OUTPUTS[graph])}


def profile(manifest: DecoderManifest, graph: str) -> list[TensorShapes]:
    """The least, the usual and the largest shapes that an engine is built for."""
    model, image = manifest.shapes, manifest.image_tokenizer
    stride = image.stride if image else 1
    sizes = image.preprocessing.sizes if image else ((0, 0),)
    width, height = min(sizes, key=lambda size: abs(size[0] - size[1]))
    usual_length = min(width * height // stride**2 + 256, model.max_length)
    longest_side = max(map(max, sizes))
    limits = [
        Sizes(1, 1, 1, 1, 2 * stride, 2 * stride),
        Sizes(1, usual_length, min(128, model.max_block), 1, height, width),
        Sizes(model.max_batch, model.max_length, model.max_block, 2, longest_side, longest_side),
    ]
    shapes = [tensor_shapes(manifest, graph, limit) for limit in limits]
    return [{name: each[name] for name in INPUTS[graph]} for each in shapes]
