"""Photo to embeddings on the CPU: ours, the method in eager PyTorch, and no method at all."""

import tempfile
from pathlib import Path

import torch

from benchmarks.common import ENCODERS, Contender, apart, export, parser, race, report_race, row
from benchmarks.contenders import eager, unmasked, write_unmasked
from focus_runtime import load
from focus_runtime.backends.openvino import cpu_has_bf16

CASES = {  # (--max-tiles, photos)
    "llava": [(1, 9)],
    "shikra": [(1, 9)],
    "qwen2.5-vl": [(1, 3)],
    "internvl": [(1, 5)],
    "smolvlm": [(1, 9), (17, 2)],
}


def main() -> None:
    arguments = parser(__doc__).parse_args()
    photos = sorted(arguments.photos.glob("*.jpg"))[-16:]
    # Without bf16 hardware PyTorch emulates it, and beating that would say nothing.
    types = {"fp32": torch.float32} | ({"bf16": torch.bfloat16} if cpu_has_bf16() else {})
    row("case", "contender", "median ms", "time against ours")
    for family in arguments.family or ENCODERS:
        for max_tiles, count in CASES[family]:
            options = ["--target", "cpu", "--max-tiles", str(max_tiles), "--no-verify"]
            engine = load(folder := export(family, arguments.work, *options)[0], "openvino")
            manifest, bf16 = engine.manifest, engine.backend.precision == "bf16"
            with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
                apart(write_unmasked, manifest, plain := Path(scratch, "plain.onnx"))
                contenders: dict[str, Contender] = {
                    f"ours: {engine.backend.description}": engine.encode,
                    "ours on ONNX Runtime": load(folder, "onnxruntime").encode,
                    "unmasked, on our backend": unmasked(manifest, plain, bf16=bf16),
                    **{f"eager {name}": eager(manifest, dtype) for name, dtype in types.items()},
                    "our preprocessing alone": engine.prepare,
                }
                times = race(contenders, photos[:count])
            report_race(f"{family}, max tiles {max_tiles}", times)
            del engine, contenders


if __name__ == "__main__":
    main()
