"""Full-size engines against the plain PyTorch statement of the method, on real photos.

Half precision is emulated: the GPU graphs run on the CPU, and every node's result is rounded.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.common import ENCODERS, export, parser, row
from focus_export.checkpoint import Checkpoint
from focus_export.expectations import Expectations, read_samples
from focus_export.verify import compare
from focus_runtime import Encoder, load
from focus_runtime.backends.cpu import CpuBackend
from focus_runtime.comparison import bounds
from focus_runtime.folder import open_folder
from focus_runtime.manifest import STAGES
from tests.support.half import rounding_session

CASES = {"llava": [(1, 16)], "smolvlm": [(1, 16), (17, 4)]}  # (--max-tiles, photos)


class Emulated(CpuBackend):
    name = "emulated"

    def __init__(self, path: Path) -> None:
        folder = open_folder(path)
        super().__init__(folder, "GPU graphs", folder.manifest.precision, "emulated")
        self.stages = [rounding_session(path / name) for name in STAGES]

    def _run_stage(self, stage: int, feeds: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        return self.stages[stage].run(None, feeds)


def engines(family: str, work: Path, tiles: list[str], *, every_kind: bool) -> Iterator[Encoder]:
    exact = export(family, work, *tiles, "--target", "cpu", "--precision", "fp32")[0]
    yield load(exact, "openvino")
    default = load(export(family, work, *tiles, "--target", "cpu")[0], "openvino")
    if default.backend.precision != "fp32":
        yield default
    if every_kind:
        yield load(exact, "onnxruntime")
        for precision in ("fp16", "bf16"):
            path = export(family, work, *tiles, "--target", "tensorrt", "--precision", precision)[0]
            yield Encoder(open_folder(path).manifest, Emulated(path))


def main() -> None:
    arguments = parser(__doc__).parse_args()
    photos = sorted(arguments.photos.glob("*.jpg"))
    row("case", "backend", "tiles", "agreement", "one mask", "ratio 0", "pixels", "within bounds")
    for family in arguments.family or ENCODERS:
        for max_tiles, count in CASES[family]:
            expectations = None
            options = ["--max-tiles", str(max_tiles)]
            for engine in engines(family, arguments.work, options, every_kind=max_tiles == 1):
                if expectations is None:
                    checkpoint = Checkpoint.of(engine.manifest, None)
                    expectations = Expectations(
                        checkpoint.family,
                        checkpoint.load_encoder()[0],
                        checkpoint.image_processor(max_tiles),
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


if __name__ == "__main__":
    main()
