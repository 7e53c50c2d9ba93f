"""Time and peak memory of exporting MMaDA at full width, verification included.

The deepest checkpoint and its engine folder need 33 GB of disk. Each is deleted after its turn.
"""

import shutil
from pathlib import Path

from benchmarks.common import export_mmada, parser, random_mmada, row


def main() -> None:
    options = parser(__doc__, families=False)
    options.add_argument("--layers", type=int, nargs="+", default=[2, 8, 16, 32])
    arguments = options.parse_args()
    row("layers", "checkpoint", "target", "time", "peak memory", "engine folder")
    for layers in arguments.layers:
        checkpoint = Path(random_mmada(layers, arguments.work)["model"])
        for target in ("cpu", "tensorrt") if layers == 2 else ("cpu",):
            folder, elapsed, peak = export_mmada(layers, arguments.work, "--target", target)
            row(
                layers, size(checkpoint), target, f"{elapsed:.0f} s", f"{peak:.2f} GB", size(folder)
            )
            shutil.rmtree(folder)
        shutil.rmtree(checkpoint.parent)


def size(folder: Path) -> str:
    return f"{sum(file.stat().st_size for file in folder.iterdir()) / 1e9:.1f} GB"


if __name__ == "__main__":
    main()
