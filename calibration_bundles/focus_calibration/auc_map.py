"""Draw each scale's AUC by layer and head, with the chosen heads outlined."""

import numpy as np
from PIL import Image

from focus_calibration.heat_map import Panel, draw_heat_maps
from focus_runtime.bundle import Scale, Uvc


def draw_auc_map(uvc: Uvc) -> Image.Image:
    return draw_heat_maps([_panel(scale) for scale in uvc.scales])


def _panel(scale: Scale) -> Panel:
    verdict = f"best AUC {scale.best_auc:.3f}" if scale.separates else "no head separates"
    return Panel(
        np.array(scale.auc),
        f"{scale.name} scale: {scale.pairs} pairs, {verdict}",
        f"the {len(scale.heads)} chosen heads are outlined",
        (0.5, 1),  # from chance
        "AUC",
        [(head.layer, head.head) for head in scale.heads],
    )
