"""What the benchmarks share: full-size models, exports in a process of their own, and photos."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from focus_export.families import ENCODERS
from tests.support import layouts
from tests.support.checkpoints import CLIP_L_336, VICUNA_7B, write_llava
from tests.support.decoders import MAGVIT, MMADA_8B, write_mmada

Contender = Callable[[Any], object]

RANDOM = {
    "llava": (write_llava, CLIP_L_336, VICUNA_7B),
    "shikra": (layouts.write_original, "shikra", CLIP_L_336 | {"image_size": 224}, 4096),
    "qwen2.5-vl": (layouts.write_qwen, layouts.QWEN_7B, 3584),
    "internvl": (layouts.write_internvl, layouts.INTERN_300M, 4096),
}
# Masking in the middle layers, as the other families have it.
SMOLVLM_RECIPE = ("--source-layers=2-6", "--focus-layers=7-10", "--ratio=0.35")


class Timed(NamedTuple):
    """What a contender in another process returns, so that the trip there is not counted."""

    seconds: float


def parser(description: str, *, families: bool = True) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    arguments.add_argument("--photos", type=Path, default=Path("../shared/coco/val2017"))
    if families:
        arguments.add_argument("--family", choices=list(ENCODERS), action="append")
    return arguments


def model(family: str, work: Path) -> str:
    """SmolVLM's real weights, or seeded random ones in the default checkpoint's size and layout."""
    if family == "smolvlm":
        return ENCODERS[family]
    folder = (work / f"{family}-random").absolute()
    if not folder.exists():
        write, *sizes = RANDOM[family]
        apart(write, folder, *sizes)
    return str(folder)


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    """Call it in a process of its own, or its peak memory would count as the next command's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def export(family: str, work: Path, *options: str) -> tuple[Path, float, float]:
    """The engine folder, and the seconds and peak gigabytes that the command took."""
    out = work / "_".join([family, *(Path(option).name.strip("-") for option in options)])
    recipe = SMOLVLM_RECIPE if family == "smolvlm" else ()
    return out, *timed(family, *recipe, *options, "--model", model(family, work), "--out", out)


def timed(*arguments: object, program: str = "focus-export") -> tuple[float, float]:
    """The seconds and peak gigabytes of one of our commands."""
    command = [str(Path(sys.executable).with_name(program)), *map(str, arguments)]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def random_mmada(layers: int, work: Path) -> dict[str, str]:
    """MMaDA-8B's width, vocabulary and shards, with MAGVIT-v2 at its size. Weights are random."""
    root = work / f"mmada-{layers}-layers"
    if not root.exists():
        apart(write_mmada, root, MMADA_8B | {"n_layers": layers}, MAGVIT)
    return {"model": str(root / "mmada"), "image_tokenizer": str(root / "magvit")}


def export_mmada(layers: int, work: Path, *options: str) -> tuple[Path, float, float]:
    model, magvit = random_mmada(layers, work).values()
    out = work / "_".join([f"mmada-{layers}", *(option.strip("-") for option in options)])
    return out, *timed(
        "mmada", *options, "--model", model, "--image-tokenizer", magvit, "--out", out
    )


def race(
    contenders: dict[str, Contender], inputs: Sequence[Any], pause: float = 0.2
) -> dict[str, list[float]]:
    """Contenders take turns on each input, so that they share any other load on the machine."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for given in [inputs[0], *inputs]:
        for name, run in contenders.items():
            time.sleep(pause)  # the last contender's threads stop spinning
            start = time.perf_counter()
            result = run(given)
            taken = time.perf_counter() - start
            times[name].append(result.seconds if isinstance(result, Timed) else taken)
    return {name: measured[1:] for name, measured in times.items()}


def report_race(case: str, times: dict[str, list[float]]) -> None:
    """Each contender's median, and the median of its time against the first's on the same input."""
    ours = next(iter(times.values()))
    for name, measured in times.items():
        ratio = np.median(np.divide(measured, ours))
        row(case, name, f"{1000 * np.median(measured):.1f}", f"{ratio:.3f}")


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
