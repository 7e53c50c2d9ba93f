"""What the benchmarks share: full-size models, exports in a process of their own, and photos."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from focus_export.families import DEFAULT_MODELS
from tests.support.checkpoints import CLIP_L_336, VICUNA_7B, write_llava


def parser(description: str) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    arguments.add_argument("--photos", type=Path, default=Path("../shared/coco/val2017"))
    arguments.add_argument("--family", choices=list(DEFAULT_MODELS), action="append")
    return arguments


def model(family: str, work: Path) -> str:
    """SmolVLM's real weights, or seeded random ones in LLaVA-1.5-7B's size and layout."""
    if family == "smolvlm":
        return DEFAULT_MODELS[family]
    folder = work / "llava-1.5-7b-random"
    if not folder.exists():
        write_llava(folder, CLIP_L_336, VICUNA_7B)
    return str(folder)


def export(family: str, work: Path, *options: str) -> tuple[Path, float, float]:
    """The engine folder, and the seconds and peak gigabytes that the command took."""
    out = work / "_".join([family, *(option.strip("-") for option in options)])
    command = [str(Path(sys.executable).with_name("focus-export")), family, *options]
    command += ["--model", model(family, work), "--out", str(out)]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return out, time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
