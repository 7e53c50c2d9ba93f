"""Draw the concentration curve with its phases, and each layer's attention over one image."""

import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from focus_calibration.phases import Phases

WIDTH, HEIGHT, MARGIN = 720, 360, 64
COLOURS = {"diffusion": "#fdf3c8", "focus": "#f9cfc7", "rediffusion": "#e3d9f2"}
CELL, CAPTION, GAP = 224, 22, 6
HEAT = (255, 40, 0)


def draw_curve(curve: np.ndarray, phases: Phases | None) -> Image.Image:
    picture = Image.new("RGB", (WIDTH + 2 * MARGIN, HEIGHT + 2 * MARGIN), "white")
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(14)
    top = 1.1 * curve.max()

    def at(layer: float, value: float) -> tuple[float, float]:
        return MARGIN + (layer + 0.5) * WIDTH / len(curve), MARGIN + HEIGHT * (1 - value / top)

    def write(place: tuple[float, float], dx: int, dy: int, text: str, anchor: str = "mm") -> None:
        draw.text((place[0] + dx, place[1] + dy), text, "black", font, anchor)

    for name, colour in COLOURS.items():
        if layers := getattr(phases, name, None):
            draw.rectangle((at(layers[0] - 0.5, top), at(layers[1] + 0.5, 0)), colour)
            write(at(sum(layers) / 2, top), 0, -12, name)
    draw.rectangle((at(-0.5, top), at(len(curve) - 0.5, 0)), outline="grey")
    points = [at(layer, value) for layer, value in enumerate(curve)]
    draw.line(points, "navy", 2)
    for point in points:
        draw.circle(point, 4, "navy")
    for layer in range(0, len(curve), -(-len(curve) // 24)):
        write(at(layer, 0), 0, 12, str(layer))
    for value in np.linspace(0, curve.max(), 5):
        write(at(-0.5, value), -6, 0, f"{1000 * value:.3g}", "rm")
    middle = (len(curve) - 1) / 2
    write(at(middle, 0), 0, 36, "layer")
    verdict = "focus layers {}-{}".format(*phases.focus) if phases else "no clear focus phase"
    write(at(middle, top), 0, -40, f"1000 x maximum / entropy of attention: {verdict}")
    return picture


def draw_attention(image: Image.Image, maps: np.ndarray, phases: Phases | None) -> Image.Image:
    """`maps` is `[layers, rows, columns]`. Each is scaled to its own maximum."""
    width, height = (max(CELL * side // max(image.size), 1) for side in image.size)
    size = width, height
    grey = image.resize(size).convert("L").convert("RGB")
    across = math.ceil(math.sqrt(1.5 * len(maps)))
    cell = (CELL + GAP, height + CAPTION + GAP)
    picture = Image.new("RGB", (across * cell[0], -(-len(maps) // across) * cell[1]), "white")
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(14)
    for layer, shares in enumerate(maps):
        left, top = layer % across * cell[0], layer // across * cell[1]
        heat = Image.fromarray((230 * np.sqrt(shares / shares.max())).astype(np.uint8))
        mask = heat.resize(size, Image.Resampling.NEAREST)
        picture.paste(
            Image.composite(Image.new("RGB", size, HEAT), grey, mask), (left, top + CAPTION)
        )
        in_focus = phases and phases.focus[0] <= layer <= phases.focus[1]
        draw.text((left, top + 3), f"layer {layer}" + " (focus)" * bool(in_focus), "black", font)
    return picture
