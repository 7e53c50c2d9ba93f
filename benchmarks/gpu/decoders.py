"""Decoders against the published procedure, a graph with no shifts, and the fp32 reference."""

import gc
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx_ir as ir
import torch

from benchmarks.decoder_step import PROMPT, sequences, shift_path
from benchmarks.gpu.models import TYPES, export, probed
from benchmarks.gpu.part import Part
from benchmarks.gpu.profiling import check_profile
from focus_export.decoders.reference import expected_step
from focus_export.decoders.source import DecoderSource
from focus_export.decoders.tracing import make_step
from focus_export.decoders.verify import MASKS, QUESTION
from focus_export.families import get_decoder_family
from focus_passes.editing import finish
from focus_runtime import Decoder, load
from focus_runtime.decoding.probe import MIN_CODES, examine
from focus_runtime.manifest import PROBE
from focus_runtime.torch_graphs import on_gpu
from tests.support import decoders
from tests.support.pictures import picture
from tests.support.published import Published

PER_STEP, REFRESH = 2, 16


def question(part: Part) -> tuple[np.ndarray, int]:
    """The ids, and the steps that fill their masks."""
    ids = sequences(1)[0][slice(PROMPT - 24, PROMPT + 8) if part.rehearsal else slice(None)]
    return ids, int(np.sum(ids == decoders.MASK)) // PER_STEP


def answering(part: Part, engine: Decoder, refresh: int = 1) -> Callable[[], np.ndarray]:
    ids, steps = question(part)
    engine.use_bundle(decoders.random_bundle(engine.manifest, strength=0.3))
    return lambda: engine.unmask(ids, steps=steps, refresh=refresh)


def time_published(part: Part, model: Path, engine: Decoder) -> float:
    peer, (ids, steps) = Published(model, TYPES[engine.backend.precision]), question(part)
    shift = torch.from_numpy(engine.uvc.shift()).to(on_gpu.GPU)
    peer.model.to(on_gpu.GPU).register_forward_pre_hook(  # it makes its mask on the CPU
        lambda _, given, named: (
            given,
            named | {"attention_mask": named["attention_mask"].to(on_gpu.GPU)},
        ),
        with_kwargs=True,
    )

    def run() -> object:
        filled = torch.tensor(ids, dtype=torch.long, device=on_gpu.GPU)
        answer = filled == decoders.MASK
        for _ in range(steps):
            peer.step(filled, answer, len(ids), PER_STEP, shift)
        return filled.cpu()

    return part.race({"published, eager": run}, 2)[0]


def against_published(part: Part) -> None:
    """Exported as `llada`, as the tokenizers are no part of this time."""
    sizes = decoders.TINY if part.rehearsal else decoders.MMADA_8B
    part.note(model=sizes, stage="writing the checkpoint")
    model = decoders.write_decoder(part.folder / "model", sizes, "mmada")
    engine = probed(part, export(part, "llada", model=str(model)))
    exact, cached = answering(part, engine), answering(part, engine, REFRESH)
    theirs = time_published(part, model, engine)
    gc.collect()
    torch.cuda.empty_cache()  # the peer's weights, for the other parts
    for name, ours, target in (("exact", exact, 1.3), (f"refresh {REFRESH}", cached, 6)):
        (ms,) = part.race({f"ours, {name}": ours}, 3)
        part.speed(
            f"{name}: times as fast as the published procedure", theirs / ms, at_least=target
        )


def step_without_shifts(model: ir.Model, mask_id: int) -> None:
    make_step(model, mask_id)
    for add in [node for node in shift_path(model.graph) if node.op_type == "Add"]:
        add.outputs[0].replace_all_uses_with(add.inputs[0])
    finish(model)


def shifts_and_check(part: Part) -> None:
    """Shifts cost the same in each layer, and the LM head is small beside four of those."""
    sizes = () if part.rehearsal else (decoders.MMADA_8B | {"n_layers": 4}, decoders.MAGVIT)
    part.note(model=sizes or "tiny")
    places = decoders.write_mmada(part.folder, *sizes)
    engine = probed(part, folder := export(part, "mmada", **places))
    with (
        patch("focus_export.decoders.export.make_step", step_without_shifts),
        patch("focus_export.decoders.reference.SHIFT_SIZE", 0),  # so that its probe has none
    ):
        plain = probed(part, export(part, "llada", "unshifted", model=places["model"]))
    contenders = {"with shifts": answering(part, engine), "without": answering(part, plain)}
    ours, theirs = part.race(contenders, 11)
    part.speed("share of time that shifts add, on four layers", ours / theirs - 1, at_most=0.01)
    check_profile(part, engine.backend, contenders["with shifts"])
    check(part, folder, places)


def check_lumina(part: Part) -> None:
    """Its decoder is MMaDA's network, so a tiny one serves to check its image tokenizer."""
    if not find_spec("diffusers"):
        part.note(skipped="diffusers is not installed")
        return
    part.note(model="tiny")
    places = decoders.write_lumina(part.folder)
    probed(part, folder := export(part, "lumina", **places))
    check(part, folder, places)


def check(part: Part, folder: Path, places: dict[str, str]) -> None:
    """Graphs are captured on the probe, and replayed with a new image and bundle."""
    engine = load(folder, part.backend)  # one that has not run the probe's shapes uncompiled
    family, probe = engine.manifest.family, dict(np.load(folder / PROBE))
    source = DecoderSource(family, places["model"])
    tokenizer = get_decoder_family(family).image_tokenizer(source, places.get("image_tokenizer"))
    new = tokenizer.expected(np.array(picture(*probe["pixels"].shape[1::-1])))
    ids = engine.prompter.sequence(new["codes"], QUESTION, MASKS)
    new |= expected_step(source, ids, None, decoders.random_bundle(engine.manifest, 1).uvc.shift())
    for case in (probe, probe, probe, new):
        found = examine(engine.backend, case)
    name = "replay with a new image and bundle"
    for output, apart in found.distances.items():
        allowed = found.allowed[output]
        part.check(f"{name}: relative error of {output}", apart.relative_error, at_most=allowed)
    part.check(f"{name}: codes in common", found.codes, at_least=MIN_CODES)
    part.check(f"{name}: the sampler commits the same tokens", found.commits_agree, at_least=1)
