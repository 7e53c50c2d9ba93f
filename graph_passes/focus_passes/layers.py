"""Find the transformer layers of a graph whose attention is the `Attention` operator."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx_ir as ir

from focus_passes.editing import PassError, dims, operand

if TYPE_CHECKING:
    from focus_passes.windows import Windows

QUERY, KEY, VALUE, MASK = range(4)


@dataclass
class Layer:
    attention: ir.Node
    values: ir.Value  # [tiles, heads, tokens, size], before any windows
    output: ir.Value  # the hidden states that leave the layer
    windows: "Windows | None" = None  # set by `attend_in_windows`

    @property
    def mask(self) -> ir.Value | None:
        return self.attention.inputs[MASK] if len(self.attention.inputs) > MASK else None

    def set_mask(self, bias: ir.Value) -> None:
        self.attention.resize_inputs(MASK + 1)
        self.attention.replace_input_with(MASK, bias)


def find_attentions(model: ir.Model) -> list[ir.Node]:
    if attentions := [node for node in model.graph if node.op_type == "Attention"]:
        return attentions
    raise PassError("find_layers", "the graph has 0 Attention nodes")


def output_projection(attention: ir.Node) -> ir.Node:
    """The MatMul that mixes an attention's heads."""
    node = attention
    while node.op_type != "MatMul":
        readers = node.outputs[0].consumers()
        if len(readers) != 1 or readers[0].op_type not in ("Transpose", "Reshape", "Add", "MatMul"):
            raise PassError("find_layers", f"{attention.name!r} has no output projection")
        node = readers[0]
    return node


def find_layers(model: ir.Model, numbers: Iterable[int] | None = None) -> list[Layer]:
    """The pre-norm layers, or those with these numbers, counted from 0 in order of execution."""
    attentions = [
        node
        for node in find_attentions(model)
        # A pooling head has queries of its own, and is no layer.
        if dims(operand(node, QUERY))[2] == dims(operand(node, KEY))[2]
    ]
    layers = []
    for number in range(len(attentions)) if numbers is None else numbers:
        if not 0 <= number < len(attentions):
            raise PassError(
                "find_layers", f"no layer {number}: the graph has {len(attentions)} Attention nodes"
            )
        layers.append(_layer(attentions[number], number))
    return layers


def _layer(attention: ir.Node, number: int) -> Layer:
    def refuse(what: str) -> PassError:
        return PassError("find_layers", f"layer {number} has no {what}")

    node = attention
    while not _is_residual(node):
        readers = [reader for reader in node.outputs[0].consumers() if reader.op_type != "Shape"]
        if len(readers) != 1 or readers[0].op_type == "Attention":
            raise refuse("residual Add around its attention")
        node = readers[0]
    around_mlp = next(filter(_is_residual, node.outputs[0].consumers()), None)
    if around_mlp is None:
        raise refuse("residual Add around its MLP, as a pre-norm transformer has")
    output = around_mlp.outputs[0]
    if len(dims(output)) != 3 or dims(output)[1] != dims(operand(attention, QUERY))[2]:
        raise refuse(f"attention over all of its [tiles, tokens, width] states, {dims(output)}")
    return Layer(attention, operand(attention, VALUE), output)


def _is_residual(node: ir.Node) -> bool:
    """An Add of two activations, and not of a bias."""
    return node.op_type == "Add" and all(operand(node, n).const_value is None for n in (0, 1))
