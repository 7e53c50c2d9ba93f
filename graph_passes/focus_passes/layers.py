"""Find the transformer layers of a graph whose attention is the `Attention` operator."""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from focus_passes.editing import PassError, operand, producer

QUERY, KEY, VALUE, MASK = range(4)


@dataclass(frozen=True)
class Projection:
    """`MatMul -> [Add] -> Reshape -> Transpose`: from tokens to `[tiles, heads, tokens, size]`."""

    matmul: ir.Node
    reshape: ir.Node
    transpose: ir.Node


@dataclass(frozen=True)
class Layer:
    attention: ir.Node
    keys: Projection
    values: Projection
    output: ir.Value  # the hidden states that leave the layer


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


def find_layers(model: ir.Model, numbers: Iterable[int]) -> list[Layer]:
    """The pre-norm layers with these numbers, counted from 0 in order of execution."""
    attentions = find_attentions(model)
    layers = []
    for number in numbers:
        if not 0 <= number < len(attentions):
            raise PassError(
                "find_layers", f"no layer {number}: the graph has {len(attentions)} Attention nodes"
            )
        layers.append(_layer(attentions[number], number))
    return layers


def _layer(attention: ir.Node, number: int) -> Layer:
    def expect(node: ir.Node | None, what: str) -> ir.Node:
        if node is None:
            raise PassError("find_layers", f"layer {number} has no {what}")
        return node

    def projection(index: int) -> Projection:
        what = "MatMul, Reshape, Transpose before its attention"
        transpose = expect(producer(attention.inputs[index], "Transpose"), what)
        reshape = expect(producer(transpose.inputs[0], "Reshape"), what)
        bias = producer(reshape.inputs[0], "Add")
        matmul = expect(producer((bias or reshape).inputs[0], "MatMul"), what)
        return Projection(matmul, reshape, transpose)

    norm = producer(projection(QUERY).matmul.inputs[0], "LayerNormalization")
    hidden = operand(expect(norm, "LayerNormalization before its queries"), 0)
    for block in ("attention", "MLP"):
        add = next((node for node in hidden.consumers() if node.op_type == "Add"), None)
        hidden = expect(add, f"residual Add around its {block}").outputs[0]
    return Layer(attention, projection(KEY), projection(VALUE), hidden)
