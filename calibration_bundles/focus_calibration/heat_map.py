"""Draw a value for each layer and head."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIDE, MARGIN = 512, 64
PALE, BLUE, RED, CHOSEN = (247, 250, 255), (8, 48, 107), (165, 15, 21), (255, 127, 14)


@dataclass(frozen=True)
class Panel:
    values: np.ndarray  # [layers, heads]
    title: str
    subtitle: str
    limits: tuple[float, float]  # with a lower one below 0, it is red, and 0 is palest
    unit: str
    outlined: Sequence[tuple[int, int]] = ()


def draw_heat_maps(panels: Sequence[Panel]) -> Image.Image:
    side = SIDE + 2 * MARGIN
    picture = Image.new("RGB", (side * len(panels), side + MARGIN // 2), "white")
    for number, panel in enumerate(panels):
        _draw(picture, panel, number * side + MARGIN, MARGIN)
    return picture


def _shades(values: np.ndarray, limits: tuple[float, float], size: tuple[int, int]) -> Image.Image:
    low, high = limits
    stops, colours = ([low, 0, high], [RED, PALE, BLUE]) if low < 0 else ([low, high], [PALE, BLUE])
    channels = [np.interp(values, stops, channel) for channel in np.transpose(colours)]
    return Image.fromarray(np.rint(np.dstack(channels)).astype(np.uint8)).resize(
        size, Image.Resampling.NEAREST
    )


def _draw(picture: Image.Image, panel: Panel, left: int, top: int) -> None:
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(14)
    (layers, heads), (low, high) = panel.values.shape, panel.limits
    tall, wide = SIDE / layers, SIDE / heads

    def write(x: float, y: float, text: str, anchor: str = "mm") -> None:
        draw.text((left + x, top + y), text, "black", font, anchor)

    picture.paste(_shades(panel.values, panel.limits, (SIDE, SIDE)), (left, top))
    draw.rectangle((left - 1, top - 1, left + SIDE, top + SIDE), outline="grey")
    for layer, head in panel.outlined:
        x, y = left + head * wide, top + layer * tall
        draw.rectangle((x, y, x + wide - 1, y + tall - 1), outline=CHOSEN, width=2)
    write(SIDE / 2, -44, panel.title)
    write(SIDE / 2, -24, panel.subtitle)
    for layer in range(0, layers, -(-layers // 16)):
        write(-8, (layer + 0.5) * tall, str(layer), "rm")
    for head in range(0, heads, -(-heads // 16)):
        write((head + 0.5) * wide, SIDE + 12, str(head))
    write(-8, -12, "layer", "rm")
    write(SIDE / 2, SIDE + 32, "head")
    key = _shades(np.linspace(low, high, SIDE // 2)[None], panel.limits, (SIDE // 2, 12))
    picture.paste(key, (left + SIDE // 4, top + SIDE + 58))
    write(SIDE / 4 - 8, SIDE + 64, f"{panel.unit} {low:.2g}", "rm")
    write(3 * SIDE / 4 + 8, SIDE + 64, f"{high:.2g}", "lm")
