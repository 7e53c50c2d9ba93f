"""The sampler's loop. It only schedules: the choice of tokens is in the sampler's graph."""

import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real

import numpy as np

from focus_runtime.backends.decoder import DecoderBackend, decoder_inputs, padded
from focus_runtime.decoding.cache import PromptCache
from focus_runtime.decoding.schedule import Block, plan_blocks
from focus_runtime.errors import FocusError
from focus_runtime.manifest import DECODER, SAMPLER, DecoderManifest

MOST = 100  # temperature or guidance: far past any use, and far short of what fp32 cannot hold

Watcher = Callable[[int, np.ndarray], None]  # a sequence's number, and its ids after a step


@dataclass(frozen=True)
class Settings:
    steps: int | None = None
    block: int = 128
    temperature: float = 0
    seed: int | None = None
    guidance: float = 0
    stop: bool = False
    refresh: int = 1
    threshold: float = 1
    entropy: int = field(default_factory=lambda: secrets.randbits(64))  # stands in for a seed

    def __post_init__(self) -> None:
        check_whole("block", self.block, 1)
        check_whole("refresh", self.refresh, 1)
        if not (isinstance(self.threshold, Real) and 0 < self.threshold <= 1):
            raise FocusError(
                f"The threshold is a probability above 0 and up to 1, not {self.threshold!r}."
            )
        if self.steps is not None:
            check_whole("steps", self.steps, 1)
        if self.seed is not None:
            check_whole("seed", self.seed, 0)
        for name, value in (("temperature", self.temperature), ("guidance", self.guidance)):
            if not 0 <= value <= MOST:
                raise FocusError(f"The {name} is 0 to {MOST}, not {value}.")

    @property
    def is_exact(self) -> bool:
        return self.refresh == self.threshold == 1

    @property
    def sure_odds(self) -> float:
        """The threshold as log-odds, which the sampler ranks by."""
        return math.log(self.threshold / (1 - self.threshold)) if self.threshold < 1 else math.inf

    def check_fits(self, manifest: DecoderManifest) -> None:
        if not (self.is_exact or manifest.decodes_fast):
            raise FocusError(
                f"A folder of format {manifest.format_version} takes no refresh or threshold. "
                "Export it again."
            )

    def noise(self, block: int, step: int, shape: tuple[int, int]) -> np.ndarray:
        """A row's noise does not depend on how many follow it, nor on the rest of the batch."""
        seed = self.entropy if self.seed is None else self.seed
        return np.random.default_rng([block, step, seed]).gumbel(size=shape)


def check_whole(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise FocusError(f"`{name}` must be a whole number from {least}, not {value!r}.")


def unmask(
    backend: DecoderBackend,
    sequences: Sequence[np.ndarray],
    shift: np.ndarray,
    settings: Settings,
    watch: Watcher | None = None,
) -> list[np.ndarray]:
    """Fill the masks of each sequence, as if it ran alone."""
    manifest = backend.manifest
    settings.check_fits(manifest)
    answers = [ids == manifest.mask_id for ids in sequences]
    plans = [plan_blocks(np.flatnonzero(a), settings.steps, settings.block) for a in answers]
    backend.check_rows(max((len(block.positions) for plan in plans for block in plan), default=0))
    filled = [ids.copy() for ids in sequences]
    for first in range(0, len(filled), backend.max_batch):
        batch = range(len(filled))[first : first + backend.max_batch]
        for number in range(max(len(plans[n]) for n in batch)):
            masked = [n for n in batch if (filled[n] == manifest.mask_id).any()]
            if not masked:
                break
            jobs = [_Job(n, filled[n], answers[n], plans[n][number]) for n in masked]
            with backend.turn():
                _fill_block(backend, jobs, number, shift, settings, watch)
            for job in jobs:
                if settings.stop and np.isin(job.ids[job.block.positions], manifest.end_ids).any():
                    job.ids[job.ids == manifest.mask_id] = manifest.end_ids[0]
    return filled


@dataclass(frozen=True)
class _Job:
    number: int
    ids: np.ndarray  # filled in place
    answer: np.ndarray
    block: Block


def _fill_block(
    backend: DecoderBackend,
    jobs: Sequence[_Job],
    block: int,
    shift: np.ndarray,
    settings: Settings,
    watch: Watcher | None,
) -> None:
    """The ids stay on the device from the first step to the last, unless someone watches."""
    draws = backend.manifest.shapes.draws
    inputs = decoder_inputs(
        backend.manifest.shapes,
        [job.ids for job in jobs],
        [job.answer for job in jobs],
        [job.block.positions for job in jobs],
        shift,
        settings.guidance,
    )
    whole = backend.start(inputs)
    backend.write(
        temperature=[settings.temperature],
        noise=np.zeros((whole.rows, draws)),
        total=np.zeros(whole.batch),
        threshold=[settings.sure_odds],
    )
    schedule = padded([job.block.counts for job in jobs], 0).T  # [steps, batch]
    cache = PromptCache(backend, [job.answer for job in jobs], settings.refresh, len(schedule))
    left = schedule.sum(axis=0)
    for step, counts in enumerate(schedule):
        most = int(left.max())
        sizes = replace(whole, rows=min(most + -most % backend.row_multiple, whole.rows))
        backend.write(counts=counts)
        if settings.temperature:
            backend.write(noise=settings.noise(block, step, (sizes.rows, draws)))
        backend.run(DECODER, cache.prepare(step, sizes))
        backend.run(SAMPLER, sizes)
        # Only a threshold makes the host wait to learn how many masks are left.
        before = left
        left = (backend.read("rows") >= 0).sum(axis=0) if settings.threshold < 1 else left - counts
        if watch or not left.any():
            backend.read_finite("total")
            for job, ids, count in zip(jobs, backend.read("ids"), before - left, strict=True):
                job.ids[:] = ids[: len(job.ids)]
                if watch and count:
                    watch(job.number, job.ids)
        if not left.any():
            break
    cache.release()
