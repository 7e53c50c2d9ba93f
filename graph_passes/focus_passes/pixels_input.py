"""Normalise in the graph, which makes the upload a quarter of the size and the hosts thinner.

fp32 [..., 3, side, side]  ->  (uint8 [..., side, side, 3] - mean) * scale
"""

import numpy as np
import onnx_ir as ir

from focus_passes.editing import FLOAT, Ops, dims, finish, typed


def take_pixels(model: ir.Model, mean: np.ndarray, scale: np.ndarray) -> None:
    """Replaces the first input by `pixels`. `mean` is in levels of 255, and both are by channel."""
    graph, op = model.graph, Ops(model.graph)
    values = graph.inputs[0]
    *leading, channels, height, width = dims(values)
    pixels = typed("pixels", ir.DataType.UINT8, [*leading, height, width, channels])
    axis = len(leading)
    planes = op.Transpose(op.Cast(pixels, to=FLOAT), perm=[*range(axis), axis + 2, axis, axis + 1])
    normal = op.Mul(op.Sub(planes, mean.reshape(-1, 1, 1)), scale.reshape(-1, 1, 1))
    normal.type, normal.shape = values.type, values.shape
    values.replace_all_uses_with(normal)
    graph.inputs[0] = pixels
    finish(model)
