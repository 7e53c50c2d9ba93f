"""Trace an encoder to a plain ONNX graph: uint8 tiles in, embeddings out."""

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
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            Encoder(family, model, processor).eval(),
            (example,),
            input_names=["pixels"],
            output_names=["embeddings"],
            dynamic_shapes=({0: torch.export.Dim("tiles")},),
            opset_version=OPSET,
            optimize=False,  # the optimiser would copy every weight
            verbose=False,
        )
    assert program is not None
    simplify(program.model)
    return program.model
