"""The decoder pipeline as users call it."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from focus_runtime.backends.decoder import DecoderBackend
from focus_runtime.bundle import Bundle, Uvc, fitting_bundle
from focus_runtime.decoding.inputs import TokenIds, paired
from focus_runtime.decoding.prompt import Prompter
from focus_runtime.decoding.unmasking import Settings, check_whole, unmask
from focus_runtime.errors import BatchError, FocusError, ImageError
from focus_runtime.folder import Folder
from focus_runtime.images import ImageLike, read_image
from focus_runtime.manifest import TEXT_TOKENIZER, DecoderManifest
from focus_runtime.preprocessing import Preprocessing

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Answer:
    text: str
    ids: np.ndarray  # the answer's tokens; with `stop`, those before the first that ends it
    ended: bool  # false if `length` cut it short
    calibrated: bool


def open_prompter(folder: Folder[DecoderManifest]) -> Prompter | None:
    manifest, file = folder.manifest, folder.path / TEXT_TOKENIZER
    if manifest.layout is None:
        return None
    return Prompter(file, manifest.layout, manifest.mask_id, manifest.shapes.max_length)


class Decoder:
    """A loaded decoder folder. Threads may share one; their runs take turns."""

    def __init__(
        self, folder: Folder[DecoderManifest], backend: DecoderBackend, bundle: Bundle | None
    ) -> None:
        self.manifest = folder.manifest
        self.backend = backend
        self._prompter = open_prompter(folder)
        self._said_uncalibrated = False
        self.use_bundle(bundle)

    def use_bundle(self, bundle: Bundle | str | os.PathLike[str] | None) -> None:
        """Change the shifts, or with None remove them. Nothing is loaded again."""
        self.uvc: Uvc | None = None if bundle is None else fitting_bundle(bundle, self.manifest).uvc
        for doubt in self.uvc.doubts() if self.uvc else ():
            log.warning("%s", doubt)

    def generate(
        self,
        image: Any,
        prompt: Any,
        *,
        length: int = 128,
        steps: int | None = None,
        block: int = 128,
        temperature: float = 0,
        seed: int | None = None,
        guidance: float = 0,
        stop: bool = True,
        strength: float | None = None,
        refresh: int = 1,
        threshold: float = 1,
        on_step: Callable[[int, np.ndarray], None] | None = None,
    ) -> Any:
        """Answer a question about a path, PIL image or uint8 array.

        docs/decoders.md has the options. A list of images or of prompts gives a list. If some of
        its images cannot be read, the BatchError holds the other answers.
        """
        check_whole("length", length, 1)
        settings = Settings(steps, block, temperature, seed, guidance, stop, refresh, threshold)
        settings.check_fits(self.manifest)
        uvc = self.uvc
        shift = self._shift(uvc, strength)
        self.backend.check_rows(min(length, block))
        pairs, many = paired(image, prompt)
        results: list[Any] = self._sequences(pairs, length)
        if not many and isinstance(results[0], ImageError):
            raise results[0]
        if uvc is None and not self._said_uncalibrated:
            self._said_uncalibrated = True
            log.warning(
                "Running uncalibrated: with no bundle, this is the unmodified model. Make one with "
                "`focus-export calibrate`."
            )
        numbers = [n for n, result in enumerate(results) if not isinstance(result, ImageError)]
        sequences = [results[n] for n in numbers]
        answers = [ids == self.manifest.mask_id for ids in sequences]
        watch = on_step and (lambda n, ids: on_step(numbers[n], ids[answers[n]]))
        for n, ids in enumerate(unmask(self.backend, sequences, shift, settings, watch)):
            results[numbers[n]] = self._answer(ids[answers[n]], stop, bool(shift.any()))
        if len(numbers) < len(results):
            raise BatchError(results)
        return results if many else results[0]

    def unmask(
        self,
        input_ids: Any,
        *,
        attention_mask: Any = None,
        steps: int | None = None,
        block: int = 128,
        temperature: float = 0,
        seed: int | None = None,
        guidance: float = 0,
        stop: bool = False,
        strength: float | None = None,
        refresh: int = 1,
        threshold: float = 1,
    ) -> Any:
        """`[batch, length]` ids with their masks filled. Unequal lengths give a list.

        Padding is where `attention_mask` is 0. It is not attended to, and comes back unchanged.
        """
        settings = Settings(steps, block, temperature, seed, guidance, stop, refresh, threshold)
        given = TokenIds(input_ids, attention_mask, self.manifest.shapes)
        shift = self._shift(self.uvc, strength)
        return given.refilled(unmask(self.backend, given.sequences, shift, settings))

    def logits(self, input_ids: Any, *, strength: float | None = None) -> np.ndarray:
        """`[batch, length, vocabulary]` from one pass, with the shifts at every mask."""
        given = TokenIds(input_ids, None, self.manifest.shapes)
        shift, most = self._shift(self.uvc, strength), self.manifest.shapes.max_block
        if not given.is_table:
            raise FocusError("logits takes sequences of one length.")
        parts = []
        for ids in given.sequences:
            for start in range(0, len(ids), most):
                with self.backend.turn():
                    self.backend.forward([ids], [np.arange(len(ids))[start : start + most]], shift)
                    parts.append(self.backend.read_finite("logits")[0])
        return np.concatenate(parts).reshape(*given.shape, -1)

    def activations(self, input_ids: Any) -> np.ndarray:
        """`[batch, layers, heads * head size]`: the unshifted heads, averaged over the masks."""
        sequences = TokenIds(input_ids, None, self.manifest.shapes).sequences
        rows = [np.flatnonzero(ids == self.manifest.mask_id) for ids in sequences]
        if not all(map(len, rows)):
            raise FocusError("Activations are averaged over masks, and a sequence has none.")
        self.backend.check_rows(max(map(len, rows)))
        parts = []
        for start in range(0, len(sequences), self.backend.max_batch):
            batch = slice(start, start + self.backend.max_batch)
            with self.backend.turn():
                self.backend.forward(sequences[batch], rows[batch], self._shift(None, None))
                parts.append(self.backend.read_finite("activations"))
        return np.concatenate(parts)

    def prepare(self, image: ImageLike) -> np.ndarray:
        """The uint8 pixels that the image tokenizer sees."""
        return np.asarray(self.preprocessing.apply(read_image(image)))

    def codes(self, pixels: np.ndarray) -> np.ndarray:
        """The image tokenizer's `[rows, columns]` for what `prepare` gave."""
        with self.backend.turn():
            self.backend.tokenize(pixels)
            self.backend.read_finite("latents")
            return self.backend.read("codes")

    @property
    def preprocessing(self) -> Preprocessing:
        if self.manifest.image_tokenizer is None:
            raise FocusError(
                "This folder has no image tokenizer. Export with `focus-export mmada` or `lumina`."
            )
        return self.manifest.image_tokenizer.preprocessing

    @property
    def prompter(self) -> Prompter:
        if self._prompter is None:
            raise FocusError(
                "This folder has no text tokenizer, so it serves only `unmask`. Export a "
                "checkpoint that has its tokenizer.json."
            )
        return self._prompter

    def _sequences(
        self, pairs: Sequence[tuple[Any, str]], length: int
    ) -> list[np.ndarray | ImageError]:
        for image, prompt in pairs:  # before any long work
            self.prompter.sequence(None, prompt, length)
            if image is None and self.manifest.image_tokenizer:
                raise FocusError(
                    f"{self.manifest.family} answers questions about an image. Give one."
                )
        codes: dict[int, Any] = {id(None): None}
        for image, _ in pairs:
            if id(image) not in codes:
                try:
                    codes[id(image)] = self.codes(self.prepare(image))
                except ImageError as error:
                    codes[id(image)] = error
        return [
            found
            if isinstance(found := codes[id(image)], ImageError)
            else self.prompter.sequence(found, prompt, length)
            for image, prompt in pairs
        ]

    def _shift(self, uvc: Uvc | None, strength: float | None) -> np.ndarray:
        if uvc is None and strength:
            raise FocusError("A strength scales a bundle's shifts, and there is no bundle.")
        return uvc.shift(strength) if uvc else np.zeros(self.manifest.shapes.shift, np.float32)

    def _answer(self, ids: np.ndarray, stop: bool, calibrated: bool) -> Answer:
        ends = np.flatnonzero(np.isin(ids, self.manifest.end_ids))
        ids = ids[: ends[0]] if stop and len(ends) else ids
        return Answer(self.prompter.decode(ids).strip(), ids, bool(len(ends)), calibrated)
