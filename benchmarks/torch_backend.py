"""The torch backend through Inductor: its compile time, its speed and its results."""

import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import export, parser, race, report_race, row
from focus_export.decoders.export import export as export_decoder
from focus_export.export import export as export_encoder
from focus_runtime import load
from tests.support import decoders, layouts
from tests.support.checkpoints import TINY_LAYERS
from tests.support.pictures import assert_same_result, picture


def small_models(scratch: Path) -> None:
    """Those whose shapes change: an encoder with loops, and a decoder with a cache."""
    options = {"target": "cpu", "precision": "fp32"}
    model = str(layouts.write_qwen(scratch / "qwen"))
    export_encoder("qwen2.5-vl", scratch / "a", model=model, **options, **TINY_LAYERS)
    engines = [load(scratch / "a", backend) for backend in ("torch", "onnxruntime")]
    for size in ((200, 150), (300, 260), (90, 400)):
        assert_same_result(*(engine.encode(picture(*size)) for engine in engines))
    row("a small Qwen", "equals ONNX Runtime at three sizes")
    export_decoder(
        "llada", scratch / "b", model=str(decoders.write_decoder(scratch / "llada")), **options
    )
    engines = [load(scratch / "b", backend) for backend in ("torch", "onnxruntime")]
    assert np.array_equal(*(x.unmask(decoders.masked(20, 12), steps=6, refresh=3) for x in engines))
    row("a small LLaDA", "gives ONNX Runtime's tokens, with a cache")


def main() -> None:
    arguments = parser(__doc__, families=False).parse_args()
    photos = sorted(arguments.photos.glob("*.jpg"))[-5:]
    folder = export("smolvlm", arguments.work, "--target", "cpu", "--max-tiles", "1")[0]
    start = time.perf_counter()
    (ours := load(folder, "torch")).encode(photos[0])
    row("smolvlm", "load, compile and encode", f"{time.perf_counter() - start:.0f} s")
    other = load(folder, "onnxruntime")
    report_race("smolvlm", race({x.backend.description: x.encode for x in (ours, other)}, photos))
    assert_same_result(
        expected := other.encode(photos[0]), ours.encode(photos[0], keep=expected.keep)
    )
    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        small_models(Path(scratch))


if __name__ == "__main__":
    main()
