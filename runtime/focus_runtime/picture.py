"""Draw a mask: the image as the encoder sees it, with the hidden patches dimmed."""

import numpy as np
from PIL import Image

from focus_runtime.manifest import Shapes
from focus_runtime.preprocessing import Tiles

DIMMED = 0.2
GAP = 8


def mask_picture(tiles: Tiles, keep: np.ndarray, shapes: Shapes) -> Image.Image:
    """The tiles in their grid. An overview, if there is one, stands to their right."""
    side, (rows, columns) = shapes.square_size, tiles.grid
    squares = tiles.pixels.reshape(-1, side, side, 3)
    patches = side // shapes.patch_size
    kept = keep[:, shapes.has_cls + shapes.registers :].reshape(-1, patches, patches)
    shown = kept.repeat(shapes.patch_size, 1).repeat(shapes.patch_size, 2)
    unseen = (0, side - shown.shape[1])  # pixels past the last whole patch
    shown = np.pad(shown, ((0, 0), unseen, unseen))
    squares = np.where(shown[..., None], squares, (squares * np.float32(DIMMED)).astype(np.uint8))
    has_overview = len(squares) > rows * columns
    picture = Image.new("RGB", (columns * side + has_overview * (GAP + side), rows * side), "white")
    picture.paste(Image.fromarray(assemble(squares, tiles.grid)))
    if has_overview:
        picture.paste(Image.fromarray(squares[-1]), (columns * side + GAP, 0))
    return picture


def assemble(squares: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """The image that `[squares, side, side, 3]` were cut from, without any overview."""
    (rows, columns), side = grid, squares.shape[1]
    laid_out = squares[: rows * columns].reshape(rows, columns, side, side, 3).swapaxes(1, 2)
    return laid_out.reshape(rows * side, columns * side, 3)
