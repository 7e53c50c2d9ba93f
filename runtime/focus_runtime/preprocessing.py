"""Image geometry, as general steps with parameters. Normalisation is part of stage 1's graph.

The arithmetic, down to its order and rounding, is that of transformers' Pillow processors.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from PIL import Image

from focus_runtime.errors import ImageError
from focus_runtime.resizing import resize

Side = Annotated[int, Meta(gt=0, le=8192)]
Level = Annotated[int, Meta(ge=0, le=255)]

MAX_UNCROPPED_PIXELS = 1 << 24
MAX_PADDED_SIDE = 16384  # a gigabyte


class _Step(Struct, frozen=True, tag_field="op", tag=str.lower):
    pass


class Pad(_Step, frozen=True):
    """Centre the image on a square of one colour."""

    colour: tuple[Level, Level, Level]

    def apply(self, image: Image.Image, resample: int) -> Image.Image:
        side = max(image.size)
        if side > MAX_PADDED_SIDE:
            raise ImageError(
                f"it is {side} px long, and this model pads up to {MAX_PADDED_SIDE} px"
            )
        square = Image.new("RGB", (side, side), self.colour)
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square


class Cover(_Step, frozen=True):
    """Scale the short side to `short_side`, and cut a square of `crop` from the centre."""

    short_side: Side
    crop: Side

    def apply(self, image: Image.Image, resample: int) -> Image.Image:
        width, height = (int(self.short_side * side / min(image.size)) for side in image.size)
        left, top = (width - self.crop) // 2, (height - self.crop) // 2
        box = (left, top, left + self.crop, top + self.crop)
        if width * height <= max(MAX_UNCROPPED_PIXELS, image.width * image.height):
            return resize(image, (width, height), resample, box)
        # A sliver would grow to gigabytes, so only the part that survives the crop is scaled.
        x, y = image.width / width, image.height / height
        margin = 4  # past any filter's reach when enlarging
        x0, y0 = max(int(left * x) - margin, 0), max(int(top * y) - margin, 0)
        part = image.crop((x0, y0, image.width - x0, image.height - y0))
        source = (left * x - x0, top * y - y0, box[2] * x - x0, box[3] * y - y0)
        rows = part.resize(
            (self.crop, part.height), resample, (source[0], 0, source[2], part.height)
        )
        return rows.resize((self.crop, self.crop), resample, (0, source[1], self.crop, source[3]))


class Fit(_Step, frozen=True):
    """Scale the long side to `long_side`, and the short side to match, up to an even number."""

    long_side: Side

    def apply(self, image: Image.Image, resample: int) -> Image.Image:
        size = _with_long_side(image, self.long_side, 2)
        return resize(image, size, resample)


class Align(_Step, frozen=True):
    """Scale the long side up to a multiple of `multiple`, then stretch the short side to one."""

    multiple: Side

    def apply(self, image: Image.Image, resample: int) -> Image.Image:
        long_side = _round_up(max(image.size), self.multiple)
        width, height = _with_long_side(image, long_side, self.multiple)
        size = (max(width, self.multiple), max(height, self.multiple))
        return resize(image, size, resample)


class Stretch(_Step, frozen=True):
    """Scale to a square, whatever the aspect ratio."""

    side: Side

    def apply(self, image: Image.Image, resample: int) -> Image.Image:
        return resize(image, (self.side, self.side), resample)


Step = Pad | Cover | Fit | Align | Stretch


class Preprocessing(Struct, frozen=True):
    steps: tuple[Step, ...]
    resample: Annotated[int, Meta(ge=0, le=5)]  # Pillow's number for the filter

    def most_tiles(self, side: int) -> int:
        """The tiles of a square image, overview included."""
        return len(prepare(Image.new("RGB", (1, 1)), self, side).pixels)


@dataclass(frozen=True)
class Tiles:
    pixels: np.ndarray  # uint8 [tiles, side, side, 3]
    grid: tuple[int, int]  # rows, columns


def prepare(image: Image.Image, preprocessing: Preprocessing, side: int) -> Tiles:
    """Run the steps and cut tiles in row order. Several tiles are followed by an overview."""
    for step in preprocessing.steps:
        image = step.apply(image, preprocessing.resample)
    rows, columns = image.height // side, image.width // side
    count = rows * columns
    pixels = np.empty((count + (count > 1), side, side, 3), np.uint8)
    cut = np.asarray(image).reshape(rows, side, columns, side, 3).swapaxes(1, 2)
    pixels[:count].reshape(cut.shape)[...] = cut
    if count > 1:
        pixels[count] = np.asarray(resize(image, (side, side), preprocessing.resample))
    return Tiles(pixels, (rows, columns))


def _with_long_side(image: Image.Image, long_side: int, multiple: int) -> tuple[int, int]:
    aspect = image.width / image.height
    if image.width >= image.height:
        return long_side, max(_round_up(int(long_side / aspect), multiple), 1)
    return max(_round_up(int(long_side * aspect), multiple), 1), long_side


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
