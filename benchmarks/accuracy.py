"""Full-size engines against the plain PyTorch statement of the method, on real photos.

Half precision is emulated: the GPU graphs run on the CPU, and every node's result is rounded.
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import ENCODERS, export, parser, row
from focus_export.expectations import Expectations, read_samples
from focus_export.opening import source_of
from focus_export.verify import compare
from focus_runtime import Encoder, load
from focus_runtime.backends.openvino import cpu_has_bf16
from focus_runtime.comparison import bounds
from tests.support.half import in_true_half

CASES = {  # (--max-tiles, photos, whether also on ONNX Runtime and in half precision)
    "llava": [(1, 4, True)],
    "shikra": [(1, 4, False)],
    "qwen2.5-vl": [(1, 1, True)],
    "internvl": [(13, 1, False)],
    "smolvlm": [(1, 16, True), (17, 2, False)],
}


def engines(family: str, work: Path, tiles: list[str], *, every_kind: bool) -> Iterator[Encoder]:
    folder = export(family, work, *tiles, "--target", "cpu", "--no-verify")[0]
    yield load(folder, "openvino")  # in bf16, where the CPU has it
    if every_kind or cpu_has_bf16():
        yield load(folder, "onnxruntime")
    for precision in ("fp16", "bf16") if every_kind else ():
        options = ["--target", "tensorrt", "--precision", precision, "--no-verify"]
        yield in_true_half(export(family, work, *tiles, *options)[0])


def main() -> None:
    arguments = parser(__doc__).parse_args()
    photos = sorted(arguments.photos.glob("*.jpg"))
    row("case", "backend", "tiles", "agreement", "one mask", "ratio 0", "pixels", "within bounds")
    for family in arguments.family or ENCODERS:
        for max_tiles, count, every_kind in CASES[family]:
            expectations = None
            options = ["--max-tiles", str(max_tiles)]
            for engine in engines(family, arguments.work, options, every_kind=every_kind):
                if expectations is None:
                    source = source_of(engine.manifest, None)
                    expectations = Expectations(
                        source,
                        source.load(),
                        source.image_processor(max_tiles),
                        engine.manifest.recipe,
                        read_samples(photos[:count], every_tile=True),
                    )
                report = compare(engine, expectations)
                row(
                    f"{family}, max tiles {max_tiles}",
                    report.backend,
                    report.tiles,
                    f"{report.agreement:.3%}",
                    report.masked,
                    report.unmasked,
                    report.pixel_error,
                    # Stricter than `verify`: tiles of near-ties count too.
                    report.passed
                    and report.agreement >= bounds(engine.backend.precision).agreement,
                )
                del engine


if __name__ == "__main__":
    main()
