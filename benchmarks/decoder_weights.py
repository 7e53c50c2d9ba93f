"""What 8-bit and 4-bit weights make of a decoder of MMaDA-8B's true size."""

import resource
import shutil
from pathlib import Path

from benchmarks.common import apart, export_mmada, parser, row
from benchmarks.decoder_export import size
from benchmarks.decoder_step import sequences
from focus_runtime import load


def peak_memory(folder: Path, backend: str) -> str:
    """Over loading, an exact step that fills the cache, and a step that reads it."""
    load(folder, backend).unmask(sequences(1)[0], steps=2, refresh=2)
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB"


def main() -> None:
    options = parser(__doc__, families=False)
    options.add_argument("--layers", type=int, default=32)
    options.add_argument("--precision", nargs="+", default=["int8", "int4"])
    arguments = options.parse_args()
    row("weights", "export", "its memory", "folder", "on ONNX Runtime", "on OpenVINO")
    for precision in arguments.precision:
        given = "--target", "cpu", "--precision", precision
        folder, seconds, peak = export_mmada(arguments.layers, arguments.work, *given)
        peaks = [apart(peak_memory, folder, backend) for backend in ("onnxruntime", "openvino")]
        row(precision, f"{seconds:.0f} s", f"{peak:.1f} GB", size(folder), *peaks)
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
