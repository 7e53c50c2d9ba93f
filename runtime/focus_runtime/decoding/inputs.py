"""Check what a caller gives a decoder, and return results in the same form."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from focus_runtime.decoding.prompt import check_prompt
from focus_runtime.errors import FocusError
from focus_runtime.manifest import DecoderShapes


def paired(image: Any, prompt: Any) -> tuple[list[tuple[Any, str]], bool]:
    """The pairs, and whether either was a list. One image or prompt goes with each of the other."""
    lengths = {len(given) for given in (image, prompt) if isinstance(given, list | tuple)}
    if len(lengths) > 1:
        raise FocusError(f"There are {len(image)} images and {len(prompt)} prompts.")
    count = next(iter(lengths), 1)
    images, prompts = (x if isinstance(x, list | tuple) else [x] * count for x in (image, prompt))
    for each in prompts:
        check_prompt(each)
    return list(zip(images, prompts, strict=True)), bool(lengths)


class TokenIds:
    """One sequence, a table of them, or a list of different lengths."""

    def __init__(self, ids: Any, attention_mask: Any, shapes: DecoderShapes) -> None:
        self._rows, self._is_single = _rows_of(ids)
        lengths = [len(row) for row in self._rows]
        self.is_table = len(set(lengths)) == 1
        self.shape = (lengths[0],) if self._is_single else (len(lengths), lengths[0])
        if attention_mask is None:
            self._present = [np.ones(length, bool) for length in lengths]
        else:
            self._present = [row.astype(bool) for row in _rows_of(attention_mask)[0]]
            if [len(row) for row in self._present] != lengths:
                raise FocusError("attention_mask does not have the shape of input_ids.")
        self.sequences = [
            _checked(row[present], shapes)
            for row, present in zip(self._rows, self._present, strict=True)
        ]

    def refilled(self, sequences: Sequence[np.ndarray]) -> Any:
        rows = [row.astype(np.int64) for row in self._rows]
        for row, present, ids in zip(rows, self._present, sequences, strict=True):
            row[present] = ids
        return np.reshape(rows, self.shape) if self.is_table else rows


def _rows_of(given: Any) -> tuple[list[np.ndarray], bool]:
    refusal = FocusError("Give token ids as [batch, length], or as a list of sequences.")
    try:
        is_single = np.ndim(given[0]) == 0
        rows = [np.asarray(row) for row in ([given] if is_single else given)]
    except (TypeError, LookupError, ValueError) as error:
        raise refusal from error
    if any(row.ndim != 1 for row in rows):
        raise refusal
    return rows, is_single


def _checked(ids: np.ndarray, shapes: DecoderShapes) -> np.ndarray:
    if not 0 < len(ids) <= shapes.max_length:
        raise FocusError(
            f"A sequence has {len(ids)} tokens, and this engine takes 1 to {shapes.max_length}. "
            "Export with a larger --max-length for more."
        )
    if ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= shapes.vocabulary:
        raise FocusError(f"Token ids are whole numbers from 0 to {shapes.vocabulary - 1}.")
    return ids.astype(np.int32)
