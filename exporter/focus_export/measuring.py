"""Measure the fp32 stages' activations: for int8, and to find those that fp16 cannot hold."""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from focus_export.staging import save_graph
from focus_passes import tap_ranges
from focus_runtime.backends.sessions import (
    cpu_session,
    onnxruntime,
    session_options,
    session_runner,
)
from focus_runtime.backends.stages import image_feeds, masking_feeds
from focus_runtime.manifest import Shapes
from focus_runtime.masking import UNMASKED
from focus_runtime.preprocessing import Tiles
from focus_runtime.selection import all_slots

log = logging.getLogger(__name__)

HEADROOM = 4  # for images that drive an activation harder than the measured ones do
LIMIT = float(np.finfo(np.float16).max) / HEADROOM
CARRIED = {"features", "importance"}  # from stage 1 to stage 2


def measure(
    tapped: Sequence[ir.Model], output: str, shapes: Shapes, images: Iterable[Tiles], scratch: Path
) -> list[list[np.ndarray]]:
    """For each stage, its tap's `output` on every tile of `images`, unmasked."""
    options = session_options()
    options.execution_order = onnxruntime().ExecutionOrder.PRIORITY_BASED  # the graph's own order
    options.add_session_config_entry("session.disable_prepacking", "1")  # it copies the weights
    runs = []
    for tiles in images:
        every = all_slots(1, tokens := shapes.tokens_for(tiles.grid))
        unmasked = masking_feeds(UNMASKED, 1, tokens) | {"slots": every, "keys": every}
        runs += [image_feeds(shapes, tiles[[n]]) | unmasked for n in range(len(tiles.pixels))]
    measured: list[list[np.ndarray]] = [[] for _ in tapped]
    for number, stage in enumerate(tapped):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            save_graph(stage, Path(folder, "tapped.onnx"))
            run = session_runner(cpu_session(Path(folder, "tapped.onnx"), options))
            log.info("Running stage %d on %d tiles", number + 1, len(runs))
            for tensors in runs:
                results = run({str(x.name): tensors[str(x.name)] for x in stage.graph.inputs})
                measured[number].append(results[output])
                tensors |= {name: results[name] for name in results.keys() & CARRIED}
            del run
    return measured


def find_overflows(
    stages: Sequence[ir.Model], shapes: Shapes, images: Iterable[Tiles], scratch: Path
) -> list[set[str]]:
    """For each stage, the names of the values that pass the limit on any tile of `images`."""
    tapped = [stage.clone() for stage in stages]
    names = [tap_ranges(stage) for stage in tapped]
    measured = measure(tapped, "ranges", shapes, images, scratch)
    return [past_limit(n, np.max(peaks, axis=0)) for n, peaks in zip(names, measured, strict=True)]


def past_limit(names: Sequence[str], peaks: np.ndarray) -> set[str]:
    return {name for name, peak in zip(names, peaks, strict=True) if not peak <= LIMIT}
