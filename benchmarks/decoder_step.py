"""A decoder's step at MMaDA-8B's width, on a 1,050-token prompt: ours, and the published procedure.

It also times a calibration pass, a photo's way to its codes, the command, and the shifts alone.
"""

import json
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

import focus_passes as passes
from benchmarks.common import Contender, export_mmada, parser, race, random_mmada, report_race, row
from focus_export.decoders.source import DecoderSource
from focus_export.decoders.tracing import trace
from focus_export.families.mmada import Magvit
from focus_export.repository import Repository
from focus_passes.editing import named
from focus_runtime import Decoder, load
from focus_runtime.backends.decoder import decoder_inputs
from focus_runtime.backends.sessions import cpu_session, in_place_options
from focus_runtime.decoding.unmasking import Settings, unmask
from focus_runtime.manifest import DECODER, read_manifest
from tests.support.decoders import BOS, MASK
from tests.support.published import Published

PROMPT, ANSWER = 1050, 128


def sequences(count: int) -> list[np.ndarray]:
    prompts = np.random.default_rng(0).integers(BOS, size=(count, PROMPT))
    return [np.append(prompt, [MASK] * ANSWER).astype(np.int32) for prompt in prompts]


def against_published(engine: Decoder, model: str, shift: np.ndarray, rounds: int) -> None:
    """The first step, in which every row is still masked: our slowest."""
    published = Published(
        model, {"fp32": torch.float32, "bf16": torch.bfloat16}[engine.backend.precision]
    )
    results: list[np.ndarray] = []
    contenders: dict[str, Contender] = {
        f"ours: {engine.backend.description}": lambda ids: results.extend(
            unmask(engine.backend, [ids], shift, Settings(steps=1))
        ),
        "published, eager": lambda ids: results.append(
            published.unmask(ids, [[ANSWER]], ANSWER, shift)
        ),
    }
    report_race("step", race(contenders, sequences(rounds)))
    recorders: dict[str, Contender] = {
        "ours": engine.activations,
        "published, eager": lambda ids: published.logits(
            torch.tensor(ids)[None], torch.tensor(False)
        ),
    }
    report_race("calibration pass", race(recorders, [ids[: PROMPT + 2] for ids in sequences(3)]))
    ours, theirs = (np.array(results[turn::2])[:, PROMPT:] for turn in (0, 1))
    row("step", "tokens in common", f"{np.mean(ours == theirs):.2%}")


def cost_of_shifts(folder: Path, model: str, shift: np.ndarray, rounds: int, scratch: Path) -> None:
    """Against a graph with no shift, tap, guidance or cache; and as a share of the profile."""
    plain = trace(DecoderSource("mmada", model), 4096)
    for rewrite in (passes.prune_rows, passes.lower_opset, passes.narrow_weights):
        rewrite(plain)
    # Both read one file: where two copies lie in memory moves a step by more than the shifts do.
    written = ir.load(folder / DECODER).graph.initializers
    for name, weight in plain.graph.initializers.items():
        if isinstance(weight.const_value, passes.Streamed):
            weight.const_value = written[name].const_value
    ir.save(plain, folder / "plain.onnx")
    rows = np.arange(PROMPT, PROMPT + ANSWER)
    shapes, positions = read_manifest(folder).shapes, np.arange(PROMPT + ANSWER, dtype=np.int32)
    feeds = [
        decoder_inputs(shapes, [ids], [ids == MASK], [rows], shift) | {"positions": positions[None]}
        for ids in sequences(rounds)
    ]

    def runner(session: Any) -> Contender:
        return lambda feed: session.run(None, {x.name: feed[x.name] for x in session.get_inputs()})

    places = {"without shifts": "plain.onnx", "with shifts": DECODER}
    contenders = {
        name: runner(cpu_session(folder / p, in_place_options())) for name, p in places.items()
    }
    report_race("decoder graph", race(contenders, feeds))
    del contenders
    (folder / "plain.onnx").unlink()

    options = in_place_options()
    options.enable_profiling, options.profile_file_prefix = True, str(scratch / "profile")
    session = cpu_session(folder / DECODER, options)
    for feed in feeds[:3]:
        session.run(None, feed)
    events = [
        e for e in json.loads(Path(session.end_profiling()).read_text()) if e["cat"] == "Node"
    ]
    added = sum(
        e["dur"] for e in events if e["name"].removesuffix("_kernel_time") in shift_nodes(folder)
    )
    row(
        "decoder graph",
        "shift nodes' share of the profile",
        f"{added / sum(e['dur'] for e in events):.2%}",
    )


@cache
def shift_nodes(folder: Path) -> set[str]:
    return {node.name for node in shift_path(ir.load(folder / DECODER).graph)}


def shift_path(graph: ir.Graph) -> set[ir.Node]:
    """From the `shift` input to each Add."""
    pending, nodes = [named("benchmark", graph.inputs, "shift")], set()
    while pending:
        for node in pending.pop().consumers():
            nodes.add(node)
            pending += node.outputs if node.op_type != "Add" else ()
    return nodes


def photo_to_codes(engine: Decoder, magvit: str, photos: list[Path]) -> None:
    eager = Magvit(Repository(magvit))
    contenders: dict[str, Contender] = {
        "ours": lambda photo: engine.codes(engine.prepare(photo)),
        "eager": lambda photo: eager.expected(engine.prepare(photo)),
    }
    report_race("photo to codes", race(contenders, photos))


def main() -> None:
    options = parser(__doc__, families=False)
    options.add_argument("--layers", type=int, default=4)
    options.add_argument("--rounds", type=int, default=9)
    options.add_argument("--backend", default="cpu")
    arguments = options.parse_args()
    model, magvit = random_mmada(arguments.layers, arguments.work).values()
    folder = export_mmada(arguments.layers, arguments.work, "--target", "cpu")[0]
    engine = load(folder, arguments.backend)
    shift = (
        np.random.default_rng(0).normal(0, 0.05, engine.manifest.shapes.shift).astype(np.float32)
    )
    row("case", "contender", "median ms", "time against the first")
    against_published(engine, model, shift, arguments.rounds)
    photos = sorted(arguments.photos.glob("*.jpg"))[-3:]
    photo_to_codes(engine, magvit, photos)
    del engine
    command = [Path(sys.executable).with_name("focus-run"), "generate", folder, photos[0]]
    command += ["--prompt=Is there a dog?", "--steps=2", f"--backend={arguments.backend}"]
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    row(
        "focus-run generate",
        "start, photo and two steps",
        f"{1000 * (time.perf_counter() - start):.0f}",
    )
    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        cost_of_shifts(folder, model, shift, arguments.rounds, Path(scratch))


if __name__ == "__main__":
    main()
