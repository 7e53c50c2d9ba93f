"""Find the activations that fp16 cannot hold, by measuring the fp32 stages."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from focus_export.staging import save_graph
from focus_passes import tap_ranges
from focus_runtime.backends.sessions import cpu_session, onnxruntime, session_options
from focus_runtime.selection import all_slots

HEADROOM = 4  # for images that drive an activation harder than the measured ones do
LIMIT = float(np.finfo(np.float16).max) / HEADROOM


def find_overflows(stages: Sequence[ir.Model], tiles: np.ndarray, scratch: Path) -> list[set[str]]:
    """For each stage, the names of the values that pass the limit on any of `tiles`."""
    options = session_options()
    options.execution_order = onnxruntime().ExecutionOrder.PRIORITY_BASED  # the graph's own order
    options.add_session_config_entry("session.disable_prepacking", "1")  # it copies the weights
    feeds = [{"pixels": tile[None]} for tile in tiles]
    overflows = []
    for stage in stages:
        tapped = stage.clone()
        names = tap_ranges(tapped)
        peaks = np.zeros(len(names), np.float32)
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            save_graph(tapped, Path(folder, "ranges.onnx"))
            session = cpu_session(Path(folder, "ranges.onnx"), options)
            for index, feed in enumerate(feeds):
                features, *_, ranges = session.run(None, feed)
                peaks = np.maximum(peaks, ranges)
                feeds[index] = {"features": features, "slots": all_slots(1, features.shape[1])}
            del session
        overflows.append(past_limit(names, peaks))
    return overflows


def past_limit(names: Sequence[str], peaks: np.ndarray) -> set[str]:
    return {name for name, peak in zip(names, peaks, strict=True) if not peak <= LIMIT}
