"""A family's prompt layout, as data, and the text tokenizer that fills it in."""

from pathlib import Path

import numpy as np
from msgspec import Struct

from focus_runtime.errors import FocusError

MAX_CHARACTERS = 1 << 20  # more than any of the models holds, and a second's work to tokenize


class _Part(Struct, frozen=True, tag_field="part", tag=str.lower):
    pass


class Tokens(_Part, frozen=True):
    ids: tuple[int, ...]


class Question(_Part, frozen=True):
    """The user's text, with the template's text on either side that a token may span."""

    before: str
    after: str
    trim: bool


class Codes(_Part, frozen=True):
    """The image's codes in row order."""

    offset: int
    row_end: tuple[int, ...] = ()


Part = Tokens | Question | Codes


class Layout(Struct, frozen=True):
    prompt: tuple[Part, ...]
    closing: tuple[int, ...] = ()  # follows the answer


def check_prompt(text: str) -> None:
    """What holds for every model."""
    if not isinstance(text, str):
        raise FocusError(f"A prompt is a string, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise FocusError(
            f"A prompt has up to {MAX_CHARACTERS} characters, not {len(text)}. Shorten it."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise FocusError(f"The prompt is not valid Unicode: {error}.") from error


class Prompter:
    def __init__(self, tokenizer_file: Path, layout: Layout, mask_id: int, max_length: int) -> None:
        from tokenizers import Tokenizer  # encoders start faster without it

        self._layout, self._mask_id, self._max_length = layout, mask_id, max_length
        self._whole = Tokenizer.from_file(str(tokenizer_file))
        # With no added tokens, a text that spells one stays text.
        self._plain = Tokenizer(self._whole.model)
        self._plain.normalizer = self._whole.normalizer
        self._plain.pre_tokenizer = self._whole.pre_tokenizer
        self._reserved = {mask_id, *self._whole.get_added_tokens_decoder()}

    def encode(self, text: str) -> list[int]:
        check_prompt(text)
        ids: list[int] = self._plain.encode(text, add_special_tokens=False).ids
        if reserved := self._reserved.intersection(ids):
            token = self._whole.id_to_token(min(reserved))
            raise FocusError(f"This tokenizer cannot write {token} as text. Take it out.")
        return ids

    def decode(self, ids: np.ndarray) -> str:
        return str(self._whole.decode(ids.tolist(), skip_special_tokens=True))

    def sequence(
        self, codes: np.ndarray | None, question: str, length: int, answer_start: str = ""
    ) -> np.ndarray:
        """The prompt, `answer_start`, `length` masks and the closing tokens."""
        ids: list[int] = []
        for part in self._layout.prompt:
            if isinstance(part, Tokens):
                ids += part.ids
            elif isinstance(part, Question):
                text = question.strip() if part.trim else question
                ids += self.encode(part.before + text + part.after)
            elif codes is not None:
                for row in (codes + part.offset).tolist():
                    ids += [*row, *part.row_end]
        ids += self.encode(answer_start)
        total = len(ids) + length + len(self._layout.closing)
        if total > self._max_length:
            raise FocusError(
                f"The image, prompt and answer take {total} tokens, and this engine holds "
                f"{self._max_length}. Shorten the prompt or the answer, or export with a larger "
                "--max-length."
            )
        return np.array([*ids, *[self._mask_id] * length, *self._layout.closing], np.int32)
