"""Each encoder against its peers, and against the fp32 reference on a CUDA graph's replay."""

from collections.abc import Callable
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from benchmarks.common import RANDOM
from benchmarks.gpu.models import export, probed
from benchmarks.gpu.part import Part
from benchmarks.gpu.peers import Peer
from benchmarks.gpu.profiling import check_profile
from focus_export import reference
from focus_export.opening import source_of
from focus_runtime import Encoder, load
from focus_runtime.comparison import agreement, bounds, distance
from focus_runtime.masking import Masking
from focus_runtime.probe import MIN_AGREEMENT
from tests.support.checkpoints import TINY_LAYERS, write_smolvlm
from tests.support.pictures import picture


def open_encoder(part: Part, family: str, batch: int | None = None) -> Encoder:
    write, *sizes = RANDOM.get(family, [write_smolvlm])
    is_tiny = part.rehearsal or not sizes  # SmolVLM has no writer at full size
    part.note(model="tiny" if is_tiny else "full size")
    model = write(part.folder / "model", *(x for x in sizes if isinstance(x, str) or not is_tiny))
    options = TINY_LAYERS if is_tiny else {}
    probed(part, folder := export(part, family, model=str(model), max_batch=batch, **options))
    return load(folder, part.backend)  # the first would capture the probe's shapes uncompiled


def photo(part: Part, seed: int) -> Image.Image:
    if part.name == "internvl":
        return picture(640, 427, seed)  # six tiles and the overview
    return picture(*((168, 140) if part.rehearsal else (640, 480)), seed)


def on_device(engine: Encoder, images: list[Image.Image]) -> Callable[[], None]:
    """What a repeated call enqueues between its upload and its download, and then a wait."""
    backend = engine.backend
    with patch.object(backend, "_enqueue", wraps=backend._enqueue) as spy:
        for _ in range(2):
            engine.encode(images)
    assert spy.call_count == 2, "the tiles do not fit one run"
    arguments, options = spy.call_args

    def run() -> None:
        with backend._device.current():
            backend._enqueue(*arguments, **options)
            backend._device.synchronize()

    return run


def time_and_check(part: Part) -> None:
    family, batch = part.name, None
    if part.name == "llava-32":
        family, batch = "llava", 2 if part.rehearsal else 32
    engine = open_encoder(part, family, batch)
    images = [photo(part, seed) for seed in range(batch or 1)]
    keep, ours = np.concatenate([x.keep for x in engine.encode(images)]), on_device(engine, images)
    part.note(tiles=len(keep), tokens=keep.shape[1])
    if part.name == "llava":
        (ms,) = part.race({"ours": ours}, 100)
        part.speed("ms from pixels on the device to embeddings", ms, at_most=2.0)
    if not batch:
        peer = Peer(engine, images, masked=True)
        ms, theirs = part.race({"ours": ours, peer.name: peer}, 15)
        part.speed(f"times as fast as {peer.name}", theirs / ms, at_least=2)
        shared = agreement(peer.keep.cpu()[:, peer.order].numpy(), keep)
        part.check("kept tokens in common with that peer", shared, at_least=MIN_AGREEMENT)
    if family == "llava":
        peer = Peer(engine, images, masked=False)
        ms, theirs = part.race({"ours": ours, peer.name: peer}, 30)
        part.speed(f"time against {peer.name}", ms / theirs, at_most=1.05 if batch else 1.25)
    check(part, engine, images)


def check_only(part: Part) -> None:
    check(part, open_encoder(part, part.name), [photo(part, 0)])


def check(part: Part, engine: Encoder, images: list[Image.Image]) -> None:
    """At each ratio a graph is captured on `images`, and replayed with a new last one."""
    check_profile(part, engine.backend, lambda: engine.encode(images))
    source, limits = source_of(engine.manifest, None), bounds(engine.backend.precision)
    model, processor, geometry = source.load().model, source.image_processor(), source.geometry
    for seed, ratio in enumerate([engine.recipe.ratio, 0.8, 0], 100):
        masking, new = replace(Masking.checked_by(engine.recipe), ratio=ratio), photo(part, seed)
        for given in (images, images, [*images[:-1], new]):
            ours = engine.encode(given, ratio=ratio)[-1]
        tile = source.family.inputs(processor(images=[new], return_tensors="pt"))[-1]
        keep = torch.from_numpy(ours.keep[-1])  # near-ties fall either way, so both get our mask
        theirs = reference.encode_masked(source.family, model, tile, engine.recipe, masking, keep)
        embeddings = theirs.embeddings.numpy()
        apart = distance(ours.embeddings[None, -len(embeddings) :], embeddings[None])
        case = f"replay with a new image at ratio {ratio}"
        part.check(f"{case}: relative error", apart.relative_error, at_most=limits.relative_error)
        part.check(f"{case}: cosine", apart.cosine, at_least=limits.cosine)
        if ratio:
            importance, features = theirs.importance.double(), theirs.features.double()
            chosen = reference.choose(importance, features, masking, geometry.has_cls)
            expected = reference.settle(chosen, importance, masking, geometry, ours.grid[1])
            shared = agreement(ours.keep[-1], expected.numpy())
            part.check(f"{case}: kept tokens in common", shared, at_least=limits.agreement)
