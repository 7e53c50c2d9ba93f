"""Run the passes in order, and write their graphs."""

from pathlib import Path

import onnx_ir as ir

import focus_passes as passes
from focus_export.families.base import Geometry
from focus_passes.layers import Layer
from focus_passes.windows import Windows
from focus_runtime.backends.stages import stage_ports
from focus_runtime.manifest import Recipe, Shapes

HALF_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
CPU_CHUNK, GPU_CHUNK = 256, 1024  # queries that attend together, over an image of any size


def with_windows(model: ir.Model, geometry: Geometry) -> tuple[list[Layer], Windows | None]:
    """Completes a traced encoder, and returns the layers that reach its output."""
    passes.drop_dead_layers(model)
    layers = passes.find_layers(model, range(geometry.live_depth))
    if not geometry.window:
        return layers, None
    windowed = [layers[number] for number in geometry.windowed_layers]
    return layers, passes.attend_in_windows(model, windowed, geometry.window)


def add_method(
    model: ir.Model, geometry: Geometry, recipe: Recipe, *, keep_fused: bool = False
) -> list[Layer]:
    """The method in its plain form, in one graph. Returns the focus layers."""
    layers, windows = with_windows(model, geometry)
    source, focus = (
        [layers[n] for n in inclusive(x)] for x in (recipe.source_layers, recipe.focus_layers)
    )
    passes.tap_features(model, source[-1])
    passes.tap_importance(model, source, keep_fused=keep_fused)
    if recipe.averages_values:  # which empties no window
        passes.add_selection_input(model, has_cls=geometry.has_cls)
        passes.mean_values(model, focus)
    else:
        passes.add_selection_input(model, has_cls=geometry.has_cls, windows=windows)
        passes.add_mask_input(model, focus)
    return focus


def make_stages(
    model: ir.Model, geometry: Geometry, shapes: Shapes, recipe: Recipe, *, for_gpu: bool
) -> list[ir.Model]:
    """The two fp32 stages of a traced encoder, which is used up."""
    focus = add_method(model, geometry, recipe, keep_fused=for_gpu and not shapes.any_size)
    ports = stage_ports(shapes, recipe)
    if "keys" in ports[1].inputs:
        passes.gather_keys(model, focus)
    passes.tap_total(model)
    if not for_gpu:
        passes.gelu_as_sigmoid(model)
    passes.lower_opset(model)
    return passes.split_stages(model, ports)


def inclusive(layers: tuple[int, int]) -> range:
    return range(layers[0], layers[1] + 1)


def save_graph(model: ir.Model, path: Path) -> None:
    """Weights go to a file beside the graph, one at a time, so size is no limit."""
    ir.save(model, path, external_data=f"{path.name}.data")
