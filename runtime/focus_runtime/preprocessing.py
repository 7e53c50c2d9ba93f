"""Image geometry, as general steps with parameters. Normalisation is in the graphs.

The arithmetic, down to its order and rounding, is that of each model's published processor.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from PIL import Image

from focus_runtime.errors import ImageError
from focus_runtime.resizing import Size, resize, resize_and_crop

Side = Annotated[int, Meta(gt=0, le=8192)]
Level = Annotated[int, Meta(ge=0, le=255)]
MAX_AREA = 1 << 26
Pixels = Annotated[int, Meta(gt=0, le=MAX_AREA)]
TileCount = Annotated[int, Meta(gt=0, le=256)]

MAX_PADDED_SIDE = 16384  # a gigabyte
MAX_ASPECT = 200  # past which Qwen's own processor refuses an image
LONGEST_AREA_SIDE = 1 << 17  # above the root of MAX_ASPECT * MAX_AREA


class _Step(Struct, frozen=True, tag_field="op", tag=str.lower):
    @property
    def unit(self) -> int:
        """The side of the squares that the result can always be cut into, or 0."""
        sides = (getattr(self, name, None) for name in ("crop", "multiple", "side"))
        return next(filter(None, sides), 0)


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
        long_side = round_up(max(image.size), self.multiple)
        width, height = _with_long_side(image, long_side, self.multiple)
        size = (max(width, self.multiple), max(height, self.multiple))
        return resize(image, size, resample)


class Stretch(_Step, frozen=True):
    """Scale to a square, whatever the aspect ratio."""

    side: Side

    def apply(self, image: Image.Image, resample: int) -> Image.Image:
        return resize(image, (self.side, self.side), resample)


class Grid(_Step, frozen=True):
    """Stretch to the grid of `least` to `most` tiles that has the nearest aspect ratio."""

    side: Side
    least: TileCount
    most: TileCount

    def __post_init__(self) -> None:
        if self.least > self.most:
            raise ValueError("a grid's least is above its most")

    def apply(self, image: Image.Image, resample: int) -> Image.Image:
        best, gap = (1, 1), math.inf
        for tiles in range(self.least, self.most + 1):
            # Of two that are equally near, the larger wins if the image has half its pixels.
            fills = 2 * image.width * image.height > tiles * self.side**2
            for columns in (n for n in range(1, tiles + 1) if tiles % n == 0):
                apart = abs(image.width / image.height - columns / (tiles // columns))
                if apart < gap or (apart == gap and fills):
                    best, gap = (columns, tiles // columns), apart
        return resize(image, (best[0] * self.side, best[1] * self.side), resample)


class Area(_Step, frozen=True):
    """Scale each side to a multiple of `multiple`, and the area to within its bounds."""

    multiple: Side
    min_pixels: Pixels
    max_pixels: Pixels

    def apply(self, image: Image.Image, resample: int) -> Image.Image:
        return resize(image, self.size_for(image.size), resample)

    def size_for(self, size: Size) -> Size:
        sides = [min(side, MAX_ASPECT * min(size)) for side in size]
        area, unit = sides[0] * sides[1], self.multiple
        width, height = (round(side / unit) for side in sides)
        if width * height * unit**2 > self.max_pixels:
            shrink = math.sqrt(area / self.max_pixels)
            width, height = (max(math.floor(side / shrink / unit), 1) for side in sides)
        elif width * height * unit**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / area)
            width, height = (math.ceil(side * grow / unit) for side in sides)
        return width * unit, height * unit

    def largest_sizes(self) -> list[Size]:
        """No result is longer than the one of these that has its short side.

        Rounding up can pass `max_pixels`: a sliver's short side, or both to reach `min_pixels`.
        """
        least, most = (pixels / self.multiple**2 for pixels in (self.min_pixels, self.max_pixels))
        sizes = []
        for short in range(1, math.ceil(math.sqrt(max(least, most))) + 1):
            long = most // short
            if short == 1:
                long = max(long, math.ceil(math.sqrt(MAX_ASPECT * max(least, most))))
            else:
                long = max(long, least // (short - 1) + 1)
            sizes.append((int(min(long, MAX_ASPECT * (short + 1))), short))
        return [(long * self.multiple, short * self.multiple) for long, short in sizes]


Step = Pad | Cover | Nearest | Fit | Align | Stretch | Grid | Area


class Preprocessing(Struct, frozen=True):
    steps: Annotated[tuple[Step, ...], Meta(min_length=1)]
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
        """Of one image, overview included."""
        if isinstance(last := self.steps[-1], Grid):
            return last.most + (last.most > 1)
        if isinstance(last, Area):
            return 1
        return len(prepare(Image.new("RGB", (1, 1)), self, side).pixels)


@dataclass(frozen=True)
class Tiles:
    pixels: np.ndarray  # uint8 [tiles, side, side, 3], or [1, patches, side, side, 3]
    grid: tuple[int, int]  # rows and columns of those squares

    def __getitem__(self, tiles: slice | list[int]) -> "Tiles":
        return Tiles(self.pixels[tiles], self.grid)


def prepare(image: Image.Image, preprocessing: Preprocessing, side: int) -> Tiles:
    """Run the steps, and cut squares of `side` in row order.

    After `Area` they are the patches of one tile. Otherwise each is a tile, and several are
    followed by an overview: of the image itself after `Grid`, and else of the steps' result.
    """
    last, scaled = preprocessing.steps[-1], preprocessing.apply(image)
    rows, columns = scaled.height // side, scaled.width // side
    cut = np.asarray(scaled).reshape(rows, side, columns, side, 3).swapaxes(1, 2)
    if isinstance(last, Area):
        return Tiles(np.ascontiguousarray(cut).reshape(1, -1, side, side, 3), (rows, columns))
    count = rows * columns
    pixels = np.empty((count + (count > 1), side, side, 3), np.uint8)
    pixels[:count].reshape(cut.shape)[...] = cut
    if count > 1:
        whole = image if isinstance(last, Grid) else scaled
        pixels[count] = np.asarray(resize(whole, (side, side), preprocessing.resample))
    return Tiles(pixels, (rows, columns))


def _with_long_side(image: Image.Image, long_side: int, multiple: int) -> tuple[int, int]:
    aspect = image.width / image.height
    if image.width >= image.height:
        return long_side, max(round_up(int(long_side / aspect), multiple), 1)
    return max(round_up(int(long_side * aspect), multiple), 1), long_side


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
