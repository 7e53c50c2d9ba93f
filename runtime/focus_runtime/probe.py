"""An input with the source model's results, run when a folder first meets a backend and device."""

from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from focus_runtime import cache
from focus_runtime.backends.decoder import DecoderBackend
from focus_runtime.backends.encoder import EncoderBackend
from focus_runtime.comparison import agreement, bounds, distance
from focus_runtime.decoding.probe import Case, examine
from focus_runtime.errors import MismatchError
from focus_runtime.folder import Folder
from focus_runtime.manifest import PROBE
from focus_runtime.masking import Masking
from focus_runtime.preprocessing import Tiles
from focus_runtime.selection import keep_from_slots

# Far above chance, and low enough that near-ties never lock a user out of a sound engine.
MIN_AGREEMENT = 0.9

B = TypeVar("B", bound=EncoderBackend | DecoderBackend)


def write_probe(folder: Path, **arrays: Any) -> None:
    np.savez(folder / PROBE, **arrays)


def proven(folder: Folder[Any], backend: B) -> B:
    """Return the backend if it passes the probe, now or in an earlier load."""
    key = ("probe", folder.manifest.to_json(), backend.description)
    if cache.recall(key) is not None:
        return backend
    with np.load(folder.path / PROBE) as archive:
        case = dict(archive)
    try:
        if isinstance(backend, DecoderBackend):
            fault = _decoder_fault(backend, case)
        else:
            fault = _encoder_fault(backend, case)
        if fault:
            raise MismatchError(f"{fault}. Export with --precision fp32, or use another backend.")
    except MismatchError as error:
        raise MismatchError(f"The probe failed on {backend.description}: {error}") from error
    cache.remember(key)
    return backend


def _encoder_fault(backend: EncoderBackend, case: Case) -> str | None:
    rows, columns = map(int, case.get("grid", (1, 1)))
    tiles, masking = Tiles(case["pixels"], (rows, columns)), Masking.checked_by(backend.recipe)
    keep = keep_from_slots(case["slots"], backend.shapes.tokens_for(tiles.grid))
    own = backend.run(tiles, masking)
    masked = own if np.array_equal(own.keep, keep) else backend.run(tiles, masking, keep)
    shared, apart = agreement(own.keep, keep), distance(masked.embeddings, case["embeddings"])
    if shared < MIN_AGREEMENT or not bounds(backend.precision).admit(apart):
        return f"{shared:.1%} of the kept tokens agree, and the embeddings have {apart}"
    return None


def _decoder_fault(backend: DecoderBackend, case: Case) -> str | None:
    findings = examine(backend, case)
    rows = findings.rows()
    return "; ".join(f"{name}: {rows[name]}" for name in findings.failures())
