"""Run a decoder's graph on the CPU in pieces, so that it needs the memory of about one layer."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from focus_export.staging import save_graph
from focus_passes import cut_into_pieces, emulate_half
from focus_runtime.backends.cpu_decoder import CpuDecoder, Runner
from focus_runtime.backends.sessions import (
    cpu_session,
    in_place_options,
    onnxruntime,
    session_runner,
)
from focus_runtime.folder import Folder
from focus_runtime.manifest import DECODER, DecoderManifest, graph_precision

MOST_WEIGHTS = 1 << 27


def run_in_pieces(
    model: ir.Model, feeds: Mapping[str, np.ndarray], scratch: Path
) -> dict[str, np.ndarray]:
    options = in_place_options()
    options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    values = dict(feeds)
    for piece in cut_into_pieces(model, MOST_WEIGHTS):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            save_graph(piece, Path(folder, "piece.onnx"))
            run = session_runner(cpu_session(Path(folder, "piece.onnx"), options))
            values |= run({str(x.name): values[str(x.name)] for x in piece.graph.inputs})
            del run
    return {str(output.name): values[str(output.name)] for output in model.graph.outputs}


def piecewise_backend(folder: Folder[DecoderManifest]) -> CpuDecoder:
    """The folder's own files, with half precision's true rounding."""

    def open_graph(graph: str) -> Runner:
        if graph != DECODER:
            return session_runner(cpu_session(folder.path / graph))
        emulate_half(model := ir.load(folder.path / graph))
        return lambda feeds: run_in_pieces(model, feeds, folder.path)

    precision = graph_precision(folder.manifest.target, folder.manifest.precision)
    library = f"ONNX Runtime {onnxruntime().__version__}, a layer at a time"
    return CpuDecoder(folder, "pieces", open_graph, library, precision)
