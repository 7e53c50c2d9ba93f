"""How images reach someone else's graph. The file does not say, and it is never guessed."""

import math
from pathlib import Path
from typing import Any

import onnx_ir as ir
from transformers import AutoImageProcessor, ViTImageProcessorPil

from focus_export.repository import Repository
from focus_runtime import FocusError

SETTINGS = "preprocessor_config.json"


def image_input(model: ir.Model) -> ir.Value:
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    if len(inputs) == 1 and inputs[0].dtype == ir.DataType.FLOAT:
        sizes = [size if isinstance(size, int) else None for size in inputs[0].shape or ()]
        if len(sizes) == 4 and sizes[1] in (3, None) and sizes[2] == sizes[3]:
            return inputs[0]
    found = ", ".join(f"{value.name} {value.dtype} {value.shape}" for value in inputs) or "none"
    raise FocusError(
        f"A vision encoder has one input, fp32 [images, 3, side, side]. This graph has {found}."
    )


def image_processor(
    file: Path,
    side: object,
    processor: str | None = None,
    mean: str | None = None,
    std: str | None = None,
) -> tuple[Any, dict[str, str]]:
    """transformers' Pillow processor, and the option that finds it again from anywhere."""
    if mean or std:
        if processor or not (mean and std and isinstance(side, int)):
            raise FocusError(
                "--mean and --std go together, for a graph of a fixed image size. Otherwise give "
                "--processor alone."
            )
        return ViTImageProcessorPil(
            size={"height": side, "width": side},
            image_mean=_channels("--mean", mean, least=-math.inf),
            image_std=_channels("--std", std, least=0),
        ), {}
    if not (processor or file.with_name(SETTINGS).is_file()):
        raise FocusError(
            f"There is no {SETTINGS} beside {file}, so its pixels' scale is unknown. Give "
            "--processor the model's hub id or folder, or give --mean and --std."
        )
    repository = Repository(processor or str(file.parent), config=SETTINGS, option="--processor")
    where = {"processor": repository.model} if processor else {}
    return repository.pretrained(AutoImageProcessor, backend="pil"), where


def _channels(option: str, text: str, least: float) -> list[float]:
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, 3) or not all(least < number < math.inf for number in numbers):
        raise FocusError(f"{option} is R,G,B or one number, for pixels from 0 to 1. Not {text!r}.")
    return numbers * (3 // len(numbers))
