"""Draw a mask: the image as the encoder sees it, with the hidden patches dimmed."""

import numpy as np
from PIL import Image

from focus_runtime.manifest import Shapes
from focus_runtime.preprocessing import Tiles

DIMMED = 0.2
GAP = 8


def mask_picture(tiles: Tiles, keep: np.ndarray, shapes: Shapes) -> Image.Image:
    """The tiles in their grid. An overview, if there is one, stands to their right."""
    side, patches = shapes.tile_size, shapes.patches_per_side
    rows, columns = tiles.grid
    has_overview = len(tiles.pixels) > rows * columns
    picture = Image.new("RGB", (columns * side + has_overview * (GAP + side), rows * side), "white")
    for index, (pixels, kept) in enumerate(zip(tiles.pixels, keep, strict=True)):
        grid = kept[shapes.has_cls :].reshape(patches, patches)
        shown = grid.repeat(shapes.patch_size, 0).repeat(shapes.patch_size, 1)
        shown = np.pad(shown, (0, side - len(shown)))  # pixels past the last whole patch are unseen
        tile = np.where(shown[..., None], pixels, pixels * DIMMED).astype(np.uint8)
        row, column = divmod(index, columns)
        corner = (column * side, row * side) if row < rows else (columns * side + GAP, 0)
        picture.paste(Image.fromarray(tile), corner)
    return picture
