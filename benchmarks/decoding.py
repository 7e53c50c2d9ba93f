"""A whole answer at MMaDA-8B's width: 128 tokens in 64 steps, after a 1,050-token prompt."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import apart, export_mmada, parser, random_mmada, row
from benchmarks.decoder_step import ANSWER, PROMPT, sequences
from focus_runtime import load
from tests.support.decoders import MASK, random_bundle
from tests.support.published import Published

STEPS, SAMPLED = 64, 3


def seconds(work: Callable[[], object]) -> tuple[float, object]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def published(model: str, precision: str, shift: np.ndarray) -> float:
    """Every step computes every position and logit, so a few steps stand for all."""
    peer = Published(model, {"fp32": torch.float32, "bf16": torch.bfloat16}[precision])
    ids = torch.tensor(sequences(1)[0]).long()
    answer, count = ids == MASK, ANSWER // STEPS
    times = [
        seconds(lambda: peer.step(ids, answer, len(ids), count, shift))[0]
        for _ in range(1 + SAMPLED)
    ]
    return STEPS * float(np.median(times[1:]))


def ours(
    folder: Path, intervals: list[int]
) -> tuple[dict[int, tuple[float, np.ndarray]], str, np.ndarray]:
    engine, ids = load(folder), sequences(1)[0]
    engine.use_bundle(random_bundle(engine.manifest, strength=0.3))
    engine.unmask(ids, steps=2, refresh=2)
    results = {
        n: seconds(lambda n=n: engine.unmask(ids, steps=STEPS, refresh=n)[PROMPT:])
        for n in intervals
    }
    return results, engine.backend.precision, engine.uvc.shift()


def main() -> None:
    options = parser(__doc__, families=False)
    options.add_argument("--layers", type=int, default=4)
    options.add_argument("--refresh", type=int, nargs="+", default=[1, 8, 16, 32])
    arguments = options.parse_known_args()[0]
    model = random_mmada(arguments.layers, arguments.work)["model"]
    folder = export_mmada(arguments.layers, arguments.work, "--target", "cpu")[0]
    results, precision, shift = apart(ours, folder, arguments.refresh)
    theirs = apart(published, model, precision, shift)
    row("contender", "seconds", "times as fast", "tokens in common with exact decoding")
    row(f"published, eager {precision}", f"{theirs:.0f}", "", "")
    for interval, (taken, tokens) in results.items():
        shared = f"{np.mean(tokens == results[1][1]):.0%}" if 1 in results else ""
        row(f"ours, refresh {interval}", f"{taken:.0f}", f"{theirs / taken:.1f}", shared)


if __name__ == "__main__":
    main()
