"""What 8-bit and 4-bit weights make of a decoder of MMaDA-8B's true size."""

import shutil
import threading
import time
from pathlib import Path

import psutil

from benchmarks.common import apart, export_mmada, parser, row
from benchmarks.decoder_export import size
from benchmarks.decoder_step import sequences
from focus_runtime import load


def run(folder: Path, backend: str) -> str:
    """A step that fills the cache, one that reads it, and the peak of what is not a mapped file."""
    process, held = psutil.Process(), []

    def sample() -> None:
        while True:
            memory = process.memory_info()
            held.append(memory.rss - memory.shared)
            time.sleep(0.02)

    threading.Thread(target=sample, daemon=True).start()
    engine = load(folder, backend)
    ends = [time.perf_counter()]
    engine.backend.watcher = lambda _: ends.append(time.perf_counter())
    engine.unmask(sequences(1)[0], steps=4, refresh=4)
    return f"{ends[2] - ends[0]:.1f} s, {ends[-1] - ends[-3]:.1f} s, {max(held) / 1e9:.1f} GB"


def main() -> None:
    options = parser(__doc__, families=False)
    options.add_argument("--layers", type=int, default=32)
    options.add_argument("--precision", nargs="+", default=["int8", "int4"])
    arguments = options.parse_args()
    row("weights", "export", "its memory", "folder", "on ONNX Runtime", "on OpenVINO")
    for precision in arguments.precision:
        given = "--target", "cpu", "--precision", precision
        folder, seconds, peak = export_mmada(arguments.layers, arguments.work, *given)
        peaks = [apart(run, folder, backend) for backend in ("onnxruntime", "openvino")]
        row(precision, f"{seconds:.0f} s", f"{peak:.1f} GB", size(folder), *peaks)
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
