"""Images to check an export on: drawn ones, so that none has to be shipped, and the user's own."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from focus_runtime.images import list_images

MAX_IMAGES = 16


def scene() -> Image.Image:
    """Shapes over detail at every scale. With no flat area, selection has few near-ties."""
    random = np.random.default_rng(0)
    size = (640, 480)
    picture = Image.new("RGB", size, "grey")
    draw = ImageDraw.Draw(picture)
    for reach in np.geomspace(300, 8, 150):
        corners = random.random(2) * size + random.normal(0, reach, (4, 2))
        draw.polygon(corners.ravel().tolist(), tuple(random.integers(0, 256, 3).tolist()))
    for cells in (6, 24, 96, 320):
        noise = Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8))
        picture = Image.blend(picture, noise.resize(size, Image.Resampling.BICUBIC), 0.1)
    return picture


def extreme_tiles(side: int) -> np.ndarray:
    """Tiles that drive activations hard: black, white, two checkerboards and noise."""
    rows, columns = np.indices((side, side))
    boards = [(rows // cell + columns // cell) % 2 for cell in (1, 8)]
    grey = np.stack([np.zeros_like(rows), np.ones_like(rows), *boards])[..., None].repeat(3, -1)
    noise = np.random.default_rng(0).integers(0, 2, (1, side, side, 3))
    return np.asarray(255 * np.concatenate([grey, noise]), np.uint8)


def images_in(folder: Path, most: int = MAX_IMAGES) -> list[Path]:
    """At `most` so many of a folder's images, spread evenly over their names."""
    paths = list_images(folder)
    count = min(len(paths), most)
    return [paths[index * len(paths) // count] for index in range(count)]
