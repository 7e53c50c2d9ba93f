"""Which steps of a block compute the prompt, and which take its keys and values from the last."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from focus_runtime.backends.decoder import DecoderBackend
from focus_runtime.decoding.tensors import Sizes


class PromptCache:
    """For one block. A prompt is what comes before its sequence's first mask."""

    def __init__(
        self, backend: DecoderBackend, answers: Sequence[np.ndarray], refresh: int, steps: int
    ) -> None:
        self._backend, self._refresh, self._steps = backend, refresh, steps
        self._starts = np.array([answer.argmax() for answer in answers])
        self._fresh = int(np.max([len(answer) for answer in answers] - self._starts))
        self._cached = max(int(self._starts.max()), 1)
        self._is_held = False

    def prepare(self, step: int, exact: Sizes) -> Sizes:
        """Call before each step, with the sizes that it would have without a cache."""
        if step % self._refresh:
            if not self._is_held:
                self._swap(self._starts)
            return replace(exact, fresh=self._fresh, cached=self._cached)
        self.release()
        if self._refresh == 1 or step == self._steps - 1:
            return exact
        self._backend.write(record=np.arange(self._cached))
        return replace(exact, record=self._cached)

    def release(self) -> None:
        if self._is_held:
            self._swap(np.zeros_like(self._starts))

    def _swap(self, starts: np.ndarray) -> None:
        self._backend.swap_cache()
        self._backend.write(start=starts)
        self._is_held = not self._is_held
