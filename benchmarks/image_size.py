"""Qwen2.5-VL's time and memory at 1,000 and 10,000 patches, each contender in its own process."""

import re
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import apart, export, parser, row
from benchmarks.contenders import Torch, plain_openvino, write_unmasked
from focus_runtime import load
from focus_runtime.manifest import read_manifest

SIZES = {(20, 50): 3, (100, 100): 1}  # rows and columns of patches: runs
CONTENDERS = ("openvino", "onnxruntime", "unmasked, on OpenVINO", "eager fp32")


def gigabytes(key: str) -> float:
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def measure(name: str, folder: Path, scratch: Path) -> None:
    manifest = read_manifest(folder)
    if name.startswith("eager"):
        run = Torch(manifest).masked
    elif name.startswith("unmasked"):
        run = plain_openvino(manifest, scratch / "plain.onnx")
    else:
        run = load(folder, name).encode
    run(scratch / "2x2.png")
    loaded = gigabytes("VmRSS")
    for (rows, columns), runs in SIZES.items():
        Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        times = []
        for _ in range(runs):
            start = time.perf_counter()
            run(scratch / f"{rows}x{columns}.png")
            times.append(time.perf_counter() - start)
        more = gigabytes("VmHWM") - loaded
        row(name, rows * columns, f"{np.median(times):.1f}", f"{loaded:.2f}", f"{more:.2f}")


def main() -> None:
    arguments = parser(__doc__, families=False).parse_args()
    photo = Image.open(max(arguments.photos.glob("*.jpg")))
    folder = export("qwen2.5-vl", arguments.work, "--target", "cpu", "--no-verify")[0]
    row("contender", "patches", "seconds", "GB when loaded", "GB more at the peak")
    with tempfile.TemporaryDirectory(dir=arguments.work) as name:
        scratch = Path(name)
        for rows, columns in [(2, 2), *SIZES]:
            photo.resize((14 * columns, 14 * rows)).save(scratch / f"{rows}x{columns}.png")
        apart(write_unmasked, read_manifest(folder), scratch / "plain.onnx")
        for contender in CONTENDERS:
            apart(measure, contender, folder, scratch)


if __name__ == "__main__":
    main()
