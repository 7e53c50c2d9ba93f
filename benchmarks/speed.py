"""Photo to embeddings on the CPU, for each encoder: ours and the peers, side by side."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image

from benchmarks import cpp
from benchmarks.common import (
    ENCODERS,
    Contender,
    Timed,
    apart,
    export,
    parser,
    race,
    report_race,
    row,
)
from benchmarks.contenders import Torch, plain_onnxruntime, plain_openvino, write_unmasked
from focus_runtime import load
from focus_runtime.backends.openvino import cpu_has_bf16
from focus_runtime.bench.running import run_bench
from focus_runtime.manifest import read_manifest
from tests.support.cpp_host import Host

VGA = (640, 480)
SIZES = {"160 x 120": (160, 120), "6000 x 4000": (6000, 4000)}
CASES = {  # photos, and export's options
    "smolvlm": (15, ["--max-tiles", "1"]),
    "llava": (11, []),
    "shikra": (9, []),
    "internvl": (5, ["--max-tiles", "1"]),
    "qwen2.5-vl": (3, ["--max-pixels", "409600"]),
}
FEW = 3
# Without bf16 hardware PyTorch emulates it, and beating that would say nothing.
TYPES = {"fp32": torch.float32} | ({"bf16": torch.bfloat16} if cpu_has_bf16() else {})
FASTEST = list(TYPES)[-1]
COLD_PEER = """
import sys, torch
from pathlib import Path
from benchmarks.contenders import Torch
from focus_runtime.manifest import read_manifest
Torch(read_manifest(Path(sys.argv[1])), eval(sys.argv[2])).masked(sys.argv[3])
"""


def alone(case: str, folder: Path, photos: list[Path]) -> None:
    report_race(case, race({"ours": load(folder).encode}, photos))


def against_runtimes(family: str, folder: Path, plain: Path, photos: list[Path]) -> None:
    engine = load(folder)
    contenders: dict[str, Contender] = {
        f"ours: {engine.backend.description}": engine.encode,
        "unmasked OpenVINO": plain_openvino(engine.manifest, plain),
    }
    report_race(family, race(contenders, photos))
    contenders = {
        "ours": engine.encode,
        "unmasked ONNX Runtime": plain_onnxruntime(engine.manifest, plain),
    }
    report_race(family, race(contenders, photos[:FEW]))
    parts = run_bench(lambda: engine, photos[:FEW], runs=FEW)[0].parts
    row(family, "parts", ", ".join(f"{name} {x.median_ms:.1f}" for name, x in parts.items()))


def against_torch(
    family: str, engines: dict[str, Path], precision: str, photos: list[Path]
) -> None:
    loaded = {name: load(folder) for name, folder in engines.items()}
    contenders: dict[str, Contender] = {name: engine.encode for name, engine in loaded.items()}
    manifest, dtype = loaded["ours"].manifest, TYPES[precision]
    compiled = Torch(manifest, dtype).compile()
    contenders[f"eager {precision}"] = Torch(manifest, dtype).masked
    contenders[f"compiled {precision}"] = compiled.masked
    if precision == FASTEST:
        contenders[f"unmasked compiled {precision}"] = compiled.unmasked
    report_race(family, race(contenders, photos if precision == FASTEST else photos[:FEW]))


def by_interface(family: str, folder: Path, built: Path, photos: list[Path], scratch: Path) -> None:
    engine, host = load(folder), Host(built / "installed/host", scratch / "host")
    host.load(folder, "auto")
    peer = Torch(engine.manifest, TYPES[FASTEST]).masked

    def in_cpp(photo: Path) -> Timed:
        return cpp.timed(host, "encode", path=photo.absolute())

    contenders = {"Python": engine.encode, "C++": in_cpp, f"eager {FASTEST}": peer}
    for name, size in SIZES.items():
        Image.open(photos[0]).resize(size).save(path := scratch / "photo.jpg", quality=90)
        report_race(f"{family}, {name}", race(contenders, [path] * FEW))
    host.close()
    lists = {"Python": engine.encode, f"eager {FASTEST}": lambda many: list(map(peer, many))}
    report_race(f"{family}, a list of 4", race(lists, [(2 * photos)[:4]]))


def from_cold(family: str, folder: Path, built: Path, photo: Path, scratch: Path) -> None:
    def command(*words: object) -> Contender:
        return lambda _: subprocess.run(list(map(str, words)), check=True, capture_output=True)

    run = Path(sys.executable).with_name("focus-run")
    contenders = {
        "focus-run encode": command(run, "encode", folder, photo, "--out", scratch / "a.npz"),
        "focus-encode": command(
            built / "prefix/bin/focus-encode", folder, photo, scratch / "a.npy"
        ),
        f"eager {FASTEST}": command(sys.executable, "-c", COLD_PEER, folder, TYPES[FASTEST], photo),
    }
    report_race(f"{family}, a new process", race(contenders, [photo]))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--calibration", default="../shared/coco/train2017", help="for int8")
    arguments = options.parse_known_args()[0]
    # One size, so that the compiled peer keeps static shapes.
    photos = [x for x in sorted(arguments.photos.glob("*.jpg")) if Image.open(x).size == VGA][::-1]
    built = cpp.build(work := arguments.work)
    row("case", "contender", "median ms", "time against the first")
    for family in arguments.family or sorted(ENCODERS, key=list(CASES).index):
        count, limits = CASES[family]
        folder, seconds, gigabytes = export(family, work, "--target", "cpu", *limits)
        row(family, "export", f"{seconds:.0f} s", f"{gigabytes:.1f} GB")
        if FASTEST == "bf16" and read_manifest(folder).precision == "fp32":
            apart(alone, f"{family}, fallen back to fp32", folder, photos[:FEW])
            forced = "--precision", "bf16", "--no-verify"
            folder = export(family, work, "--target", "cpu", *limits, *forced)[0]
        engines = {"ours": folder}
        if family == "smolvlm":  # on random weights, int8's choice of layers would mean nothing
            int8 = "--precision", "int8", "--images", arguments.calibration
            engines["ours, int8"], seconds, gigabytes = export(
                family, work, "--target", "cpu", *limits, *int8
            )
            row(family, "export, int8", f"{seconds:.0f} s", f"{gigabytes:.1f} GB")
        with tempfile.TemporaryDirectory(dir=work) as name:
            scratch = Path(name)
            apart(write_unmasked, read_manifest(folder), scratch / "plain.onnx")
            apart(against_runtimes, family, folder, scratch / "plain.onnx", photos[:count])
            for precision in TYPES:
                apart(against_torch, family, engines, precision, photos[:count])
            apart(by_interface, family, folder, built, photos, scratch)
            from_cold(family, folder, built, photos[0], scratch)


if __name__ == "__main__":
    main()
