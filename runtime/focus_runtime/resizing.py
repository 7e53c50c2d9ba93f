"""Pillow's resize, to the same bits, on every core. On a GPU it takes longer than the encoder."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from PIL import Image

Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]

MAX_UNCROPPED_PIXELS = 1 << 24
MAX_THREADS = 8
PIXELS_PER_THREAD = 200_000  # below this, a thread costs more than it saves


def resize(image: Image.Image, size: Size, resample: int, crop: Box | None = None) -> Image.Image:
    """Equal to `image.resize(size, resample).crop(crop)`.

    Pillow resizes the rows, rounds to 8 bits, then resizes the columns. Each row or column is
    independent, so strips of them can be done apart, and columns outside `crop` not at all.
    """
    left, top, right, bottom = crop or (0, 0, *size)
    if _columns_may_go_first(image, size):
        return image.resize(size, resample).crop((left, top, right, bottom))
    image = _one_pass(image, (size[0], image.height), resample)
    if crop:
        image = image.crop((left, 0, right, image.height))
    image = _one_pass(image, (image.width, size[1]), resample)
    return image.crop((0, top, image.width, bottom)) if crop else image


def resize_and_crop(image: Image.Image, size: Size, resample: int, box: Box) -> Image.Image:
    """The same, for a `box` at the centre of an image that may be a sliver."""
    if size[0] * size[1] <= max(MAX_UNCROPPED_PIXELS, image.width * image.height):
        return resize(image, size, resample, box)
    # A sliver would grow to gigabytes, so only the part that survives the crop is scaled.
    left, top, right, bottom = box
    x, y = image.width / size[0], image.height / size[1]
    margin = 4  # past any filter's reach when enlarging
    x0, y0 = max(int(left * x) - margin, 0), max(int(top * y) - margin, 0)
    part = image.crop((x0, y0, image.width - x0, image.height - y0))
    source = (left * x - x0, top * y - y0, right * x - x0, bottom * y - y0)
    width, height = right - left, bottom - top
    rows = part.resize((width, part.height), resample, (source[0], 0, source[2], part.height))
    return rows.resize((width, height), resample, (0, source[1], width, source[3]))


def _columns_may_go_first(image: Image.Image, size: Size) -> bool:
    """Where Pillow 13, or Pillow 12, swaps its passes. The order changes the rounding."""
    lost_height, lost_width = image.height - size[1], image.width - size[0]
    return lost_height > 0 and (lost_height > 2 * lost_width or image.height > 100 * image.width)


def _one_pass(image: Image.Image, size: Size, resample: int) -> Image.Image:
    if size == image.size:
        return image
    along_rows = size[1] == image.height
    lines = image.height if along_rows else image.width
    work = max(size[0] * size[1], image.width * image.height)
    threads = min(_cores(), MAX_THREADS, work // PIXELS_PER_THREAD, lines)
    if threads < 2:
        return image.resize(size, resample)
    result = Image.new("RGB", size, None)

    def resize_strip(bounds: tuple[int, int]) -> None:
        start, end = bounds
        box = (0, start, image.width, end) if along_rows else (start, 0, end, image.height)
        strip_size = (size[0], end - start) if along_rows else (end - start, size[1])
        result.paste(image.crop(box).resize(strip_size, resample), box[:2])

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(resize_strip, pairwise(lines * n // threads for n in range(threads + 1))))
    return result


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
