"""Read what users bring as the upright RGB picture that they see."""

import io
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from focus_runtime.errors import FocusError, ImageError

ImageLike = str | os.PathLike[str] | io.BytesIO | Image.Image | np.ndarray

# Not every format that Pillow knows: EPS, for one, would hand the file to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
MAX_PIXELS = 1 << 28  # above a phone's 200 megapixels, which Pillow's default refuses

if Image.MAX_IMAGE_PIXELS == (1 << 30) // 12:  # so the program has not set a limit of its own
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns from there, and refuses from twice it


def read_image(image: ImageLike) -> Image.Image:
    if isinstance(image, np.ndarray):
        return _to_rgb(_from_array(image))
    if not isinstance(image, str | os.PathLike | io.BytesIO | Image.Image):
        raise ImageError(
            f"An image is a path, BytesIO, PIL image or uint8 array, not {type(image).__name__}."
        )
    name = name_of(image)
    try:
        if isinstance(image, Image.Image):
            return _to_rgb(ImageOps.exif_transpose(image))
        with (
            io.BytesIO(image.getvalue())
            if isinstance(image, io.BytesIO)
            else open(name, "rb") as stream
        ):
            if not stream.read(1):
                raise ValueError("it is empty")
            opened = Image.open(stream, formats=FORMATS)
            ImageOps.exif_transpose(opened, in_place=True)
            return _to_rgb(opened)
    except UnidentifiedImageError as error:
        raise ImageError(f"Cannot read {name}: it is none of {', '.join(FORMATS)}.") from error
    except Image.DecompressionBombError as error:
        limit = f"{2 * (Image.MAX_IMAGE_PIXELS or 0) / 1e6:.0f} megapixels"
        raise ImageError(
            f"Cannot read {name}: it is above the limit of {limit}. Scale it down."
        ) from error
    except MemoryError as error:
        raise ImageError(f"Cannot read {name}: there is not the memory for it.") from error
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise ImageError(f"Cannot read {name}: {reason}.") from error


def name_of(image: ImageLike) -> str:
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    return getattr(image, "filename", "") or "the image"


def list_images(folder: Path) -> list[Path]:
    """A folder's images at any depth, by their suffixes, in order."""
    suffixes = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in suffixes and not path.name.startswith(".")
    )
    if not paths:
        raise FocusError(f"{folder} is not a folder with images in it.")
    return paths


def with_folders_listed(names: Sequence[str]) -> list[str]:
    return [
        str(x)
        for name in names
        for x in (list_images(Path(name)) if os.path.isdir(name) else [name])
    ]


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    laid_out = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if array.dtype != np.uint8 or not laid_out or not array.size:
        raise ImageError(
            "An image array is uint8, [height, width] or [height, width, 3 or 4] in RGB order. "
            f"This one is {array.dtype} {list(array.shape)}."
        )
    return Image.fromarray(array)


def _to_rgb(image: Image.Image) -> Image.Image:
    if 0 in image.size:
        raise ValueError("it has no pixels")
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit grey at 255."""
    levels = np.asarray(image)
    if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
        raise ValueError("its 32-bit values have no fixed range; save it with 8 or 16 bits")
    grey = np.rint(levels / 257).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)
