"""libfocus against the Python runtime, on the very same ONNX Runtime and OpenVINO libraries."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.common import Timed, export, export_mmada, parser, race, report_race, row
from focus_runtime import load
from focus_runtime.backends.sessions import onnxruntime
from tests.support.cpp_host import ROOT, Host, given_as
from tests.support.decoders import MASK
from tests.support.pictures import assert_same_result

BACKENDS = ("onnxruntime", "openvino")
ENCODERS = {"smolvlm": ["--max-tiles", "1"], "llava": [], "qwen2.5-vl": ["--max-pixels", "200704"]}
SIZES = [(160, 120), (640, 480), (1920, 1080), (6000, 4000)]
TINY = ROOT / "tests/data/format-1/engine"


def build(work: Path) -> Path:
    """The tests' build, but linked to the ONNX Runtime in Python's wheel."""
    out = (work / "cpp").absolute()
    (linked := out / "wheel").mkdir(parents=True, exist_ok=True)
    (library,) = Path(onnxruntime().__file__).with_name("capi").glob("libonnxruntime.so.*")
    (link := linked / "libonnxruntime.so.1").unlink(missing_ok=True)
    link.symlink_to(library)
    settings = os.environ | {
        "FOCUS_CPP_BUILD": str(out),
        "FOCUS_CPP_OPTION": f"-DOnnxRuntime_LIBRARY={link}",
    }
    command = [ROOT / "scripts/build-cpp", "installed"]
    subprocess.run(command, env=settings, stdout=sys.stderr, check=True)
    return out


def timed(host: Host, call: str, **fields: Any) -> Timed:
    return Timed(float(host.ask(call, **fields).microseconds) / 1e6)


def race_encoders(
    host: Host, name: str, folder: Path, frames: list[np.ndarray], repeats: int = 1
) -> None:
    for backend in BACKENDS:
        engine = load(folder, backend)
        host.load(folder, backend)
        contenders = {
            "C++": lambda frame: Timed(
                repeats * timed(host, "encode", **given_as(frame), repeats=repeats).seconds
            ),
            "Python": lambda frame, engine=engine: [engine.encode(frame) for _ in range(repeats)],
        }
        report_race(f"{name}, {backend}", race(contenders, frames))
        ours, theirs = host.encode(frames[0]), engine.encode(frames[0])
        assert_same_result(ours, theirs)
        row(
            name,
            "largest difference",
            f"{np.abs(ours.embeddings - theirs.embeddings).max():.1e}",
            "",
        )


def race_preprocessing(host: Host, name: str, folder: Path, photo: Image.Image, work: Path) -> None:
    engine = load(folder, "onnxruntime")
    host.load(folder)
    contenders = {
        "C++": lambda image: timed(host, "prepare", **given_as(image)),
        "Python": engine.prepare,
    }
    for size in SIZES:
        (scaled := photo.resize(size)).save(path := work / "photo.jpg", quality=90)
        for kind, image in (("frame", np.asarray(scaled)), ("JPEG", path.absolute())):
            report_race(
                f"{name}, prepare a {kind} of {size[0]} x {size[1]}", race(contenders, [image] * 7)
            )


def race_commands(built: Path, folder: Path, photos: list[Path], work: Path) -> None:
    def command(*words: object) -> None:
        subprocess.run(list(map(str, words)), check=True, capture_output=True)

    ours, theirs = built / "prefix/bin/focus-encode", Path(sys.executable).with_name("focus-run")
    contenders = {
        "focus-encode": lambda photo: command(ours, folder, photo, work / "photo.npy"),
        "focus-run encode": lambda photo: command(
            theirs, "encode", folder, photo, "--out", work / "photo.npz"
        ),
    }
    report_race("smolvlm, the whole command", race(contenders, photos))


def race_decoder(host: Host, folder: Path) -> None:
    prompts = np.random.default_rng(0).integers(100_000, size=(7, 200), dtype=np.int32)
    sequences = list(np.pad(prompts, ((0, 0), (0, 32)), constant_values=MASK))
    for backend in BACKENDS:
        engine = load(folder, backend)
        host.load(folder, backend)
        contenders = {
            "C++": lambda ids: timed(host, "unmask", ids=ids, steps=2),
            "Python": lambda ids, engine=engine: engine.unmask(ids, steps=2),
        }
        report_race(f"mmada, {backend}", race(contenders, sequences))
        assert np.array_equal(
            host.unmask(sequences[0], steps=2), engine.unmask(sequences[0], steps=2)
        )
        del engine, contenders


def main() -> None:
    arguments = parser(__doc__, families=False).parse_args()
    work, photos = arguments.work, sorted(arguments.photos.glob("*.jpg"))[-9:]
    frames = [np.asarray(Image.open(photo).convert("RGB")) for photo in photos]
    host = Host((built := build(work)) / "installed/host", work / "host")
    row("case", "contender", "median ms", "time against C++")
    race_encoders(
        host, "100 calls of a tiny encoder", TINY, [frame[:32, :32].copy() for frame in frames], 100
    )
    for family, options in ENCODERS.items():
        folder = export(family, work, "--target", "cpu", "--no-verify", *options)[0]
        race_encoders(host, family, folder, frames[: 5 if family == "qwen2.5-vl" else None])
        if family == "smolvlm":
            race_commands(built, folder, photos[:5], work)
            folder = export(family, work, "--target", "cpu", "--no-verify")[0]
        if family != "qwen2.5-vl":
            race_preprocessing(host, family, folder, Image.open(photos[-1]), work)
    race_decoder(host, export_mmada(2, work, "--target", "cpu")[0])
    host.close()


if __name__ == "__main__":
    main()
