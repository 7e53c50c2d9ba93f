"""The visual attention ratio (VAR): the share of a new token's attention that is on the image."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from focus_calibration.evaluation.answerer import Prompt
from focus_calibration.heat_map import Panel, draw_heat_maps
from focus_calibration.scoring.intervals import CONFIDENCE, interval, subsample_sums
from focus_export.bridge import attach
from focus_export.language_model import LanguageModel
from focus_export.reference import attention_of
from focus_runtime import FocusError, load
from focus_runtime.files import check_outputs, replacing
from focus_runtime.folder import open_folder
from focus_runtime.images import read_image
from focus_runtime.manifest import EncoderManifest
from focus_runtime.masking import masking_for
from focus_runtime.summaries import table


@dataclass(frozen=True)
class Attended:
    tokens: torch.Tensor  # the answer
    ratio: np.ndarray  # [tokens, layers, heads]: of the query that gave each token


def visual_attention_ratio(model: Any, inputs: Mapping[str, Any], **options: Any) -> Attended:
    """Generates for one prompt. `inputs` are the processor's, and `options` are for `generate`."""
    ids, text = inputs["input_ids"], model.get_decoder()
    places = (ids[0] == model.config.image_token_id).nonzero()[:, 0]
    if len(ids) != 1 or options.get("num_beams", 1) != 1 or not len(places):
        raise FocusError("The attention ratio is of one prompt that has an image, with one beam.")
    shares: list[torch.Tensor] = []

    def record(_module: Any, _inputs: Any, outputs: tuple[torch.Tensor, ...]) -> None:
        shares.append(outputs[1][0, :, -1, places].sum(dim=1, dtype=torch.float32))

    with ExitStack() as hooks:
        hooks.callback(text.set_attn_implementation, text.config._attn_implementation)
        text.set_attn_implementation("eager")  # the only one that gives its probabilities
        for layer in text.layers:
            hooks.enter_context(attention_of(layer).register_forward_hook(record))
        tokens = model.generate(**inputs, **{"do_sample": False, "num_beams": 1} | options)[
            0, ids.shape[1] :
        ]
    by_step = torch.stack(shares).unflatten(0, (-1, len(text.layers)))
    return Attended(tokens, by_step[: len(tokens)].cpu().numpy())


def draw_ratios(off: np.ndarray, on: np.ndarray) -> Image.Image:
    """Each is `[layers, heads]`."""
    most, change = max(off.max(), on.max()), max(np.abs(on - off).max(), 1e-6)
    return draw_heat_maps(
        [
            Panel(off, "Without masking", f"mean {off.mean():.4f}", (0, most), "VAR"),
            Panel(on, "With focus masking", f"mean {on.mean():.4f}", (0, most), "VAR"),
            Panel(on - off, "Change", f"mean {(on - off).mean():+.4f}", (-change, change), "VAR"),
        ]
    )


@dataclass(frozen=True)
class Ratios:
    images: int
    off: float
    on: float
    interval: tuple[float, float] | None  # of the change
    map: str

    def __str__(self) -> str:
        ends = "{:+.4f} to {:+.4f}".format(*self.interval) if self.interval else "too few images"
        change = f"{self.on - self.off:+.4f} ({CONFIDENCE:.0%} interval: {ends})"
        means = {"VAR off": f"{self.off:.4f}", "VAR on": f"{self.on:.4f}"}
        return table({"images": self.images, **means, "change": change, "heat map": self.map})


def compare_ratios(
    folder: Path,
    images: Sequence[Path],
    out: Path,
    prompt: Prompt,
    *,
    model: str | None = None,
    backend: str = "auto",
    **options: Any,
) -> Ratios:
    """The mean over images, with the method and without. `options` are those of `masking_for`."""
    opened = open_folder(folder, EncoderManifest)
    masking_for(opened.manifest.recipe, **options)  # mistakes are refused before any long work
    for path in images:
        read_image(path)
    check_outputs([out], ".png", images)
    language, engine = LanguageModel(opened, model), load(opened, backend)
    bridge, maps = attach(language.model, engine), []
    for picture in map(read_image, tqdm(images, "Answering", unit="image", mininterval=2)):
        inputs = language.inputs(picture, engine.prepare(picture).grid, prompt)
        for arm in ({"strategy": "none"}, options):
            bridge.configure(**arm)
            found = visual_attention_ratio(language.model, inputs, max_new_tokens=prompt.max_tokens)
            maps.append(found.ratio.mean(axis=0))
    off, on = np.array(maps[::2]), np.array(maps[1::2])
    with replacing(out) as partial:
        draw_ratios(off.mean(axis=0), on.mean(axis=0)).save(partial, "PNG")
    changes = (on - off).mean(axis=(1, 2))
    sums, counts = subsample_sums(np.stack([changes, np.ones_like(changes)])[..., None])[..., 0]
    return Ratios(
        len(images), float(off.mean()), float(on.mean()), interval(sums / counts), str(out)
    )
