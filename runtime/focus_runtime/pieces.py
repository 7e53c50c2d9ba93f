"""An encoder's prompt layout, as data, and the pieces that it makes of a result and a question."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from focus_runtime.decoding.prompt import Question


class TileMarks(Struct, frozen=True):
    """For a model that marks each tile. Rows and columns count from 1."""

    tile: str  # before each, with {row} and {column}
    row_end: str
    overview: str  # before the overview that follows the rows
    alone: str  # before an image's only tile


class EncoderLayout(Struct, frozen=True, kw_only=True):
    """All but `question` is markup. They part at special tokens, which no other token spans."""

    add_start: bool  # whether the tokenizer adds its start token, if it has the habit
    opening: str
    tiles: TileMarks | None
    image_end: str
    question: Question
    closing: str
    image_token: str  # stands for an embedding, where a prompt is all text
    merge: Annotated[int, Meta(gt=0)] | None  # patches along an embedding's side, if it has a place
    reserved: tuple[str, ...]  # the special tokens


@dataclass(frozen=True)
class Text:
    text: str
    markup: bool  # if not, a special token that it spells is to stay text


@dataclass(frozen=True)
class Embeddings:
    rows: slice  # of the result's embeddings
    grid: tuple[int, int] | None  # for a model that gives each a row and a column

    @property
    def extent(self) -> int:
        """How far the position moves on."""
        return max(self.grid) if self.grid else int(self.rows.stop - self.rows.start)

    def positions(self, start: int) -> np.ndarray:
        """`[1, embeddings]`, or with a grid `[3, embeddings]`: time, row and column."""
        return start + np.indices((1, *self.grid) if self.grid else (self.extent,)).reshape(
            3 if self.grid else 1, -1
        )


Piece = Text | Embeddings


def lay_out(
    layout: EncoderLayout, grid: tuple[int, int], embeddings: int, question: str
) -> list[Piece]:
    pieces: list[Piece] = []
    markup = layout.opening
    for marks, piece in _image(layout, grid, embeddings):
        pieces += [Text(markup + marks, True), piece]
        markup = ""
    around = layout.question
    asked = around.before + (question.strip() if around.trim else question) + around.after
    pieces += [Text(layout.image_end, True), Text(asked, False), Text(layout.closing, True)]
    return [piece for piece in pieces if not isinstance(piece, Text) or piece.text]


def _image(
    layout: EncoderLayout, grid: tuple[int, int], embeddings: int
) -> Iterator[tuple[str, Embeddings]]:
    """Each run of embeddings, with the marks before it."""
    marks, merge, (rows, columns) = layout.tiles, layout.merge, grid
    if marks is None or rows * columns == 1:
        merged = (rows // merge, columns // merge) if merge else None
        yield marks.alone if marks else "", Embeddings(slice(0, embeddings), merged)
        return
    each = embeddings // (rows * columns + 1)
    for number in range(rows * columns + 1):
        row, column = divmod(number, columns)
        own = marks.tile.replace("{row}", str(row + 1)).replace("{column}", str(column + 1))
        before = (marks.row_end if row and not column else "") + (
            own if row < rows else marks.overview
        )
        yield before, Embeddings(slice(number * each, (number + 1) * each), None)
