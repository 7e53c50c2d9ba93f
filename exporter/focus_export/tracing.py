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
    def __init__(self, family: Family, model: Any) -> None:
        super().__init__()
        self.family, self.model = family, model

    def forward(self, pixel_values: torch.Tensor, grid: torch.Tensor | None = None) -> torch.Tensor:
        return self.family.embed(self.model, pixel_values, *([] if grid is None else [grid]))


def trace(family: Family, model: Any) -> ir.Model:
    """The graph shares its weights with `model`."""
    geometry = family.geometry(model.config)
    side, patch = geometry.tile_size, geometry.patch_size
    examples = {"pixel_values": torch.zeros(2, 3, side, side)}  # one tile would freeze the batch
    axes: list[dict[int, Any]] = [{0: torch.export.Dim("tiles")}]
    if geometry.window:
        grid = torch.tensor([3, 5], dtype=torch.int32) * (side // patch)
        examples = {"pixel_values": torch.zeros(1, int(grid.prod()), 3, patch, patch), "grid": grid}
        axes = [{1: "tokens"}, {}]
    graph = to_onnx(Encoder(family, model), examples, ["embeddings"], axes)
    simplify(graph, fold_all=True)
    return graph


def to_onnx(
    module: torch.nn.Module,
    examples: dict[str, torch.Tensor],
    outputs: list[str],
    axes: dict[int, Any] | list[dict[int, Any]],
    opset: int = OPSET,
) -> ir.Model:
    """`axes` are the dynamic ones, of every input alike or of each."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        warnings.filterwarnings("ignore", "# The axis name")  # on a name that two inputs share
        program = torch.onnx.export(
            module.eval(),
            tuple(examples.values()),
            input_names=list(examples),
            output_names=outputs,
            dynamic_shapes=tuple(axes) if isinstance(axes, list) else (axes,) * len(examples),
            opset_version=opset,
            optimize=False,  # the optimiser would copy every weight
            verbose=False,
        )
    assert program is not None
    return program.model
