"""Take the visual evidence out of an image, or out of its boxes. Results are prepared pixels."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from PIL import Image, ImageFilter

from focus_calibration.coco import Box
from focus_runtime import ImageError
from focus_runtime.preprocessing import Preprocessing

Degradation = Literal["blur", "noise"]

BLUR_RADIUS, COCO_SIDE = 5, 640  # a larger photo is blurred in proportion
NOISE_STEP = 500  # of DDPM's linear schedule
SIGNAL_LEFT = float(np.prod(1 - np.linspace(1e-4, 0.02, 1000)[:NOISE_STEP]))
ASPECT_SLACK = 0.02


def degraded(
    image: Image.Image, steps: Preprocessing, kind: Degradation, random: np.random.Generator
) -> np.ndarray:
    if kind == "blur":
        radius = BLUR_RADIUS * max(max(image.size) / COCO_SIDE, 1)
        return np.asarray(steps.apply(image.filter(ImageFilter.GaussianBlur(radius))))
    clean = np.asarray(steps.apply(image)) / 127.5 - 1
    noisy = SIGNAL_LEFT**0.5 * clean + (1 - SIGNAL_LEFT) ** 0.5 * random.standard_normal(
        clean.shape
    )
    return np.asarray(np.rint(127.5 * (noisy.clip(-1, 1) + 1)), np.uint8)


def inside(
    image: Image.Image,
    boxes: Sequence[Box],
    drawn_on: tuple[float, float] | None,
    steps: Preprocessing,
) -> np.ndarray:
    """bool `[height, width, 3]`: where the boxes lie once the image is scaled and cropped."""
    width, height = drawn_on or image.size
    x, y = image.width / width, image.height / height
    if abs(x / y - 1) > ASPECT_SLACK:
        raise ImageError(
            f"its boxes are for {width:g} x {height:g} px, and upright it is {image.width} x "
            f"{image.height}"
        )
    stencil = Image.new("RGB", image.size)
    for left, top, wide, high in boxes:
        corners = np.array([left * x, top * y, (left + wide) * x, (top + high) * y])
        left, top, right, bottom = np.rint(corners.clip(0, image.size * 2)).astype(int).tolist()
        stencil.paste("white", (left, top, right, bottom))
    return np.asarray(steps.apply(stencil)) > 127
