"""Image geometry, as general steps with parameters. Normalisation is in the graphs.

The arithmetic, down to its order and rounding, is that of each model's published processor.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from PIL import Image

from focus_runtime.errors import ImageError
from focus_runtime.resizing import Size, resize, resize_and_crop

Side = Annotated[int, Meta(gt=0, le=8192)]
Level = Annotated[int, Meta(ge=0, le=255)]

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
    round_offset: bool = False  # half to even, as torchvision does; transformers rounds down

    def apply(self, image: Image.Image, resample: int) -> Image.Image:
        width, height = (int(self.short_side * side / min(image.size)) for side in image.size)
        whole = round if self.round_offset else int
        left, top = (whole((side - self.crop) / 2) for side in (width, height))
        box = (left, top, left + self.crop, top + self.crop)
        return resize_and_crop(image, (width, height), resample, box)


class Nearest(_Step, frozen=True):
    """Cover the one of `sizes` that has the nearest aspect ratio, and cut it from the centre."""

    sizes: Annotated[tuple[tuple[Side, Side], ...], Meta(min_length=1)]  # width, height

    def apply(self, image: Image.Image, resample: int) -> Image.Image:
        def scales(size: Size) -> list[float]:
            return sorted([size[0] / image.width, size[1] / image.height])

        crop = max(self.sizes, key=lambda size: (scales(size)[0] / scales(size)[1], size))
        while scales(crop)[1] <= 0.5:
            image = resize(image, (image.width // 2, image.height // 2), Image.Resampling.BOX)
        width, height = (round(side * scales(crop)[1]) for side in image.size)
        left, top = (width - crop[0]) // 2, (height - crop[1]) // 2
        box = (left, top, left + crop[0], top + crop[1])
        return resize_and_crop(image, (width, height), resample, box)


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


Step = Pad | Cover | Nearest | Fit | Align | Stretch


class Preprocessing(Struct, frozen=True):
    steps: tuple[Step, ...]
    resample: Annotated[int, Meta(ge=0, le=5)]  # Pillow's number for the filter

    def apply(self, image: Image.Image) -> Image.Image:
        for step in self.steps:
            image = step.apply(image, self.resample)
        return image

    @property
    def sizes(self) -> tuple[Size, ...]:
        """Every size that a decoder's steps give."""
        last = self.steps[-1]
        return (
            last.sizes
            if isinstance(last, Nearest)
            else (self.apply(Image.new("RGB", (1, 1))).size,)
        )

    def most_tiles(self, side: int) -> int:
        """The tiles of a square image, overview included."""
        return len(prepare(Image.new("RGB", (1, 1)), self, side).pixels)


@dataclass(frozen=True)
class Tiles:
    pixels: np.ndarray  # uint8 [tiles, side, side, 3]
    grid: tuple[int, int]  # rows, columns


def prepare(image: Image.Image, preprocessing: Preprocessing, side: int) -> Tiles:
    """Run the steps and cut tiles in row order. Several tiles are followed by an overview."""
    image = preprocessing.apply(image)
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
