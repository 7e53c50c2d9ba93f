"""Prepare an encoder for int8: move its activations' outliers into the weights (SmoothQuant).

MatMul(x, W)  ->  MatMul(x / s, diag(s) W), where s balances each channel's peaks on the two sides
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from focus_passes.editing import (
    FLOAT,
    Ops,
    PassError,
    add_output,
    dims,
    finish,
    operand,
    placed_after,
)

# Of a product's output. On SmolVLM, those above this cause most of the embeddings' error.
MOST_NOISE = 0.04
FAINTEST = 1e-3  # of the largest peak: other images may wake a channel that these left silent


@dataclass(frozen=True)
class Smoothed:
    products: list[str]  # the MatMuls to quantize
    ranges: dict[str, tuple[float, float]]  # of their inputs
    left_out: int


def _products(graph: ir.Graph) -> dict[ir.Value, list[ir.Node]]:
    """The products with a matrix of weights, by their input."""
    found: dict[ir.Value, list[ir.Node]] = {}
    for node in graph:
        if node.op_type == "MatMul":
            x, weight = operand(node, 0), operand(node, 1)
            if x.const_value is None and weight.is_initializer() and len(dims(weight)) == 2:
                found.setdefault(x, []).append(node)
    return found


def tap_channels(model: ir.Model) -> None:
    """Adds `channels` `[4, channels]`: products' inputs' least, most, mean and mean square."""
    graph, op = model.graph, Ops(model.graph)
    parts = []
    for x, products in _products(graph).items():
        with placed_after(x.producer() or graph[0]):
            rows = op.Reshape(x, [-1, dims(operand(products[0], 1))[0]])
            reduced = [f(rows, [0]) for f in (op.ReduceMin, op.ReduceMax, op.ReduceMean)]
            parts.append(op.Concat(*reduced, op.ReduceMean(op.Mul(rows, rows), [0]), axis=0))
    if not parts:
        raise PassError("tap_channels", "a stage has no MatMul with a matrix of weights, for int8")
    add_output(graph, op.Concat(*parts, axis=1), "channels", FLOAT, [4, None])


def smooth(model: ir.Model, measured: Sequence[np.ndarray], *, symmetric: bool) -> Smoothed:
    """`measured` has `channels` for each run. Products that int8 would harm stay as they are."""
    graph, op, runs = model.graph, Ops(model.graph), np.stack(measured)
    table = np.stack([runs[:, 0].min(0), runs[:, 1].max(0), *runs[:, 2:].mean(0)])
    chosen, ranges, left_out = [], {}, 0
    for x, products in _products(graph).items():
        weights = [_matrix(operand(node, 1)) for node in products]
        (low, high, mean, square), table = np.hsplit(table, [len(weights[0])])
        weight_peaks = np.max([np.abs(w).max(axis=1) for w in weights], axis=0)
        scale = np.sqrt(_floored(np.maximum(-low, high)) / _floored(weight_peaks))
        least, most = min((low / scale).min(), 0), max((high / scale).max(), 0)
        step = (2 * max(-least, most) if symmetric else most - least) / 255
        moments = (square - mean**2) / scale**2, square / scale**2
        if not all(_noise(w * scale[:, None], step, *moments) <= MOST_NOISE for w in weights):
            left_out += len(products)
            continue
        smoothed = op.Mul(x, 1 / scale)
        for node, weight in zip(products, weights, strict=True):
            scaled = ir.Value(
                name=f"{node.name}.smoothed", const_value=ir.tensor(weight * scale[:, None])
            )
            scaled.dtype, scaled.shape = FLOAT, ir.Shape(weight.shape)
            graph.register_initializer(scaled)
            node.replace_input_with(0, smoothed)
            node.replace_input_with(1, scaled)
        chosen += products
        ranges[smoothed] = float(least), float(most)
    finish(model)
    names = {str(value.name): bounds for value, bounds in ranges.items()}
    return Smoothed([str(node.name) for node in chosen], names, left_out)


def _matrix(weight: ir.Value) -> np.ndarray:
    assert weight.const_value is not None
    return weight.const_value.numpy()


def _floored(peaks: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(peaks, FAINTEST * peaks.max() + 1e-12))


def _noise(weight: np.ndarray, step: float, variance: np.ndarray, square: np.ndarray) -> float:
    """Rounding's share of the output, taking channels as independent and errors as uniform."""
    energy, weight_steps = np.square(weight).sum(axis=1), np.abs(weight).max(axis=0) / 127
    noise = (step**2 * energy.sum() + np.square(weight_steps).sum() * square.sum()) / 12
    return float(np.sqrt(noise / max(variance @ energy, 1e-30)))
