"""Trace torch modules to plain ONNX graphs."""

import logging
import warnings
from typing import Any

import onnx_ir as ir
import torch

from focus_export.families.base import Family
from focus_passes import simplify

OPSET = 23  # the first with an Attention operator, which the passes work on


class Encoder(torch.nn.Module):
    """Normalising in the graph makes the upload a quarter of the size, and the hosts thinner."""

    def __init__(self, family: Family, model: Any, processor: Any) -> None:
        super().__init__()
        self.family, self.model = family, model
        rescale = processor.rescale_factor if processor.do_rescale else 1.0
        mean, std = (
            (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        )
        self.mean = torch.nn.Buffer(torch.tensor(mean).float().reshape(-1, 1, 1) / rescale)
        self.scale = torch.nn.Buffer(rescale / torch.tensor(std).float().reshape(-1, 1, 1))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:  # [tiles, side, side, 3]
        pixel_values = (pixels.float().permute(0, 3, 1, 2) - self.mean) * self.scale
        return self.family.embed(self.model, pixel_values)


def trace(family: Family, model: Any, processor: Any) -> ir.Model:
    """The graph shares its weights with `model`."""
    side = model.config.vision_config.image_size
    example = torch.zeros(2, side, side, 3, dtype=torch.uint8)  # one tile would freeze the batch
    axes = {0: torch.export.Dim("tiles")}
    graph = to_onnx(Encoder(family, model, processor), {"pixels": example}, ["embeddings"], axes)
    simplify(graph)
    return graph


def to_onnx(
    module: torch.nn.Module,
    examples: dict[str, torch.Tensor],
    outputs: list[str],
    axes: dict[int, Any],
    opset: int = OPSET,
) -> ir.Model:
    """`axes` are the dynamic ones, of every input."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        warnings.filterwarnings("ignore", "# The axis name")  # on a name that two inputs share
        program = torch.onnx.export(
            module.eval(),
            tuple(examples.values()),
            input_names=list(examples),
            output_names=outputs,
            dynamic_shapes=(axes,) * len(examples),
            opset_version=opset,
            optimize=False,  # the optimiser would copy every weight
            verbose=False,
        )
    assert program is not None
    return program.model
