"""The selection kernel's time, as the CUDA graph that an engine replays."""

from unittest.mock import patch

import numpy as np

from benchmarks.gpu.part import Part
from focus_runtime.comparison import FULL
from focus_runtime.cuda.dpp import DppKernel
from tests.runtime.test_selection import expected_slots, problem, select_with_kernel


def time_kernel(part: Part) -> None:
    tokens, width, count = (65, 64, 26) if part.rehearsal else (577, 1024, 230)
    arguments, enqueue = (*problem(1, tokens, width), count, True), DppKernel.enqueue

    def timed(kernel: DppKernel, *buffers: object, **options: object) -> None:
        device = kernel._device
        graph = device.capture(lambda: enqueue(kernel, *buffers, **options))
        (ms,) = part.race({"ours": lambda: (device.replay(graph), device.synchronize())}, 200)
        part.speed(f"ms to select {count} from {tokens}, kernel matrix included", ms, at_most=0.3)

    with patch.object(DppKernel, "enqueue", timed):
        shared = np.isin(expected_slots(*arguments), select_with_kernel(*arguments)).mean()
    part.check("share of the fp64 reference's picks, on replay", shared, at_least=FULL.agreement)
