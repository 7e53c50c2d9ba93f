"""One tile with the source model's results, run when a folder first meets a backend and device."""

from pathlib import Path

import numpy as np

from focus_runtime import cache
from focus_runtime.backends.base import Backend
from focus_runtime.comparison import agreement, bounds, distance
from focus_runtime.errors import MismatchError
from focus_runtime.folder import Folder
from focus_runtime.manifest import PROBE
from focus_runtime.selection import keep_from_slots

# Far above chance, and low enough that near-ties never lock a user out of a sound engine.
MIN_AGREEMENT = 0.9


def write_probe(
    folder: Path, pixels: np.ndarray, count: int, slots: np.ndarray, embeddings: np.ndarray
) -> None:
    np.savez(folder / PROBE, pixels=pixels, count=count, slots=slots, embeddings=embeddings)


def proven(folder: Folder, backend: Backend) -> Backend:
    """Return the backend if it passes the probe, now or in an earlier load."""
    key = ("probe", folder.manifest.to_json(), backend.description)
    if cache.recall(key) is not None:
        return backend
    with np.load(folder.path / PROBE) as probe:
        pixels, slots, expected = probe["pixels"], probe["slots"], probe["embeddings"]
        count = int(probe["count"])
    tokens = folder.manifest.shapes.tokens
    try:
        selected = backend.run(pixels, count).slots
        apart = distance(np.asarray(backend.run(pixels, slots).embeddings), expected)
        shared = agreement(keep_from_slots(selected, tokens), keep_from_slots(slots, tokens))
        if shared < MIN_AGREEMENT or not bounds(backend.precision).admit(apart):
            raise MismatchError(
                f"{shared:.1%} of the kept tokens agree, and the embeddings have {apart}. "
                "Export with --precision fp32, or use another backend."
            )
    except MismatchError as error:
        raise MismatchError(f"The probe failed on {backend.description}: {error}") from error
    cache.remember(key)
    return backend
