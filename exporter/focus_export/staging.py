"""Run the passes in order, and write their graphs."""

from pathlib import Path

import onnx_ir as ir

import focus_passes as passes
from focus_runtime.manifest import Recipe

HALF_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}


def make_stages(
    model: ir.Model, recipe: Recipe, *, has_cls: bool, for_gpu: bool
) -> tuple[ir.Model, ir.Model]:
    """The two fp32 stages of a traced encoder, which is used up."""
    passes.drop_dead_layers(model)
    source = passes.find_layers(model, inclusive(recipe.source_layers))
    focus = passes.find_layers(model, inclusive(recipe.focus_layers))
    passes.tap_features(model, source[-1])
    passes.tap_importance(model, source, keep_fused=for_gpu)
    passes.tap_total(model)
    passes.add_mask_input(model, focus)
    passes.gather_keys(model, focus, spare_slot=has_cls)
    if not for_gpu:
        passes.gelu_as_sigmoid(model)
    passes.lower_opset(model)
    return passes.split_stages(model)


def inclusive(layers: tuple[int, int]) -> range:
    return range(layers[0], layers[1] + 1)


def save_graph(model: ir.Model, path: Path) -> None:
    """Weights go to a file beside the graph, one at a time, so size is no limit."""
    ir.save(model, path, external_data=f"{path.name}.data")
