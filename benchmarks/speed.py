"""Photo to embeddings on the CPU: ours, the method in eager PyTorch, and no method at all."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
from PIL import Image

import focus_passes as passes
from benchmarks.common import ENCODERS, Contender, export, parser, race, report_race, row
from focus_export import reference
from focus_export.checkpoint import Checkpoint
from focus_export.staging import save_graph
from focus_export.tracing import trace
from focus_runtime import Encoder, load
from focus_runtime.backends.openvino import compile_graph, cpu_has_bf16
from focus_runtime.selection import kept_count

CASES = {"llava": [(1, 9)], "smolvlm": [(1, 9), (17, 3)]}  # (--max-tiles, photos)


def eager(checkpoint: Checkpoint, model: Any, engine: Encoder, dtype: torch.dtype) -> Contender:
    """Fused attention wherever the method does not need the probabilities, and fp32 selection."""
    manifest, model = engine.manifest, copy.deepcopy(model).to(dtype)
    processor = checkpoint.image_processor(manifest.most_tiles)
    count = kept_count(manifest.recipe.ratio, manifest.shapes.tokens)

    def run(photo: Path) -> object:
        pixels = processor(images=[Image.open(photo)], return_tensors="pt")["pixel_values"]
        return [  # a tile at a time is faster than one batch
            reference.encode_masked(
                checkpoint.family, model, tile, manifest.recipe, count, torch.float32
            ).embeddings
            for tile in pixels.flatten(0, -4).to(dtype).split(1)
        ]

    return run


def unmasked(checkpoint: Checkpoint, model: Any, engine: Encoder, scratch: Path) -> Contender:
    """One graph with no tap, cut or gather, on our backend, precision and preprocessing."""
    graph = trace(checkpoint.family, model, checkpoint.image_processor(None))
    passes.gelu_as_sigmoid(graph)
    passes.lower_opset(graph)
    save_graph(graph, scratch / "plain.onnx")
    request = compile_graph(scratch / "plain.onnx", bf16=engine.backend.precision == "bf16")
    return lambda photo: [request.infer(tile[None]) for tile in engine.prepare(photo).pixels]


def main() -> None:
    arguments = parser(__doc__).parse_args()
    photos = sorted(arguments.photos.glob("*.jpg"))[-16:]
    # Without bf16 hardware PyTorch emulates it, and beating that would say nothing.
    types = {"fp32": torch.float32} | ({"bf16": torch.bfloat16} if cpu_has_bf16() else {})
    row("case", "contender", "median ms", "time against ours")
    for family in arguments.family or ENCODERS:
        for max_tiles, count in CASES[family]:
            folder = export(
                family, arguments.work, "--target", "cpu", "--max-tiles", str(max_tiles)
            )[0]
            engine = load(folder, "openvino")
            checkpoint = Checkpoint.of(engine.manifest, None)
            model = checkpoint.load_encoder()[0]
            with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
                contenders: dict[str, Contender] = {
                    f"ours: {engine.backend.description}": engine.encode,
                    "ours on ONNX Runtime": load(folder, "onnxruntime").encode,
                    "unmasked, on our backend": unmasked(checkpoint, model, engine, Path(scratch)),
                    **{f"eager {n}": eager(checkpoint, model, engine, t) for n, t in types.items()},
                    "our preprocessing alone": engine.prepare,
                }
                times = race(contenders, photos[:count])
            report_race(f"{family}, max tiles {max_tiles}", times)


if __name__ == "__main__":
    main()
