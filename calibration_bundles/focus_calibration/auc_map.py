"""Draw each scale's AUC by layer and head, with the chosen heads outlined."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from focus_runtime.bundle import Scale, Uvc

SIDE, MARGIN = 512, 64
LOW, HIGH, CHOSEN = (247, 250, 255), (8, 48, 107), (255, 127, 14)


def draw_auc_map(uvc: Uvc) -> Image.Image:
    panel = SIDE + 2 * MARGIN
    picture = Image.new("RGB", (panel * len(uvc.scales), panel + MARGIN // 2), "white")
    for number, scale in enumerate(uvc.scales):
        _draw_scale(picture, scale, number * panel + MARGIN, MARGIN)
    return picture


def _shades(auc: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """0.5, which is chance, and anything below it are palest."""
    share = (2 * auc - 1).clip(0, 1)[..., None]
    colours = np.rint((1 - share) * LOW + share * HIGH).astype(np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.NEAREST)


def _draw_scale(picture: Image.Image, scale: Scale, left: int, top: int) -> None:
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(14)
    auc = np.array(scale.auc)
    high, wide = (SIDE / count for count in auc.shape)

    def write(x: float, y: float, text: str, anchor: str = "mm") -> None:
        draw.text((left + x, top + y), text, "black", font, anchor)

    picture.paste(_shades(auc, (SIDE, SIDE)), (left, top))
    draw.rectangle((left - 1, top - 1, left + SIDE, top + SIDE), outline="grey")
    for head in scale.heads:
        x, y = left + head.head * wide, top + head.layer * high
        draw.rectangle((x, y, x + wide - 1, y + high - 1), outline=CHOSEN, width=2)
    verdict = f"best AUC {scale.best_auc:.3f}" if scale.separates else "no head separates"
    write(SIDE / 2, -44, f"{scale.name} scale: {scale.pairs} pairs, {verdict}")
    write(SIDE / 2, -24, f"the {len(scale.heads)} chosen heads are outlined")
    for layer in range(0, len(auc), -(-len(auc) // 16)):
        write(-8, (layer + 0.5) * high, str(layer), "rm")
    for number in range(0, auc.shape[1], -(-auc.shape[1] // 16)):
        write((number + 0.5) * wide, SIDE + 12, str(number))
    write(-8, -12, "layer", "rm")
    write(SIDE / 2, SIDE + 32, "head")
    key = _shades(np.linspace(0.5, 1, SIDE // 2)[None], (SIDE // 2, 12))
    picture.paste(key, (left + SIDE // 4, top + SIDE + 58))
    write(SIDE / 4 - 8, SIDE + 64, "AUC 0.5", "rm")
    write(3 * SIDE / 4 + 8, SIDE + 64, "1.0", "lm")
