"""Lower to opset 20, the newest that TensorRT 10.3 parses.

Attention(q, k, v, mask)  ->  MatMul(Softmax(MatMul(q * scale, k^T) + mask), v)
"""

import onnx
import onnx_ir as ir

from focus_passes.editing import Ops, PassError, dims, finish, operand, replace
from focus_passes.layers import KEY, MASK, QUERY, VALUE

OPSET = 20
IR_VERSION = 9


def lower_opset(model: ir.Model) -> None:
    """Requires that every other operator exists at opset 20 with the attributes it uses."""
    for node in list(model.graph):
        if node.op_type == "Attention":
            expand_attention(model.graph, node)
    for node in model.graph:
        if not onnx.defs.has(node.op_type, OPSET):
            raise PassError("lower_opset", f"{node.op_type} has no form at opset {OPSET}")
        if newer := set(node.attributes) - set(
            onnx.defs.get_schema(node.op_type, OPSET).attributes
        ):
            raise PassError("lower_opset", f"{node.op_type} has no {min(newer)} at opset {OPSET}")
    model.opset_imports[""] = OPSET
    model.ir_version = IR_VERSION
    finish(model)


def expand_attention(graph: ir.Graph, attention: ir.Node) -> ir.Value:
    """Spell out one attention, and return its probabilities."""
    op = Ops(graph)
    weights = probabilities(op, attention, operand(attention, QUERY))
    replace(graph, attention.outputs[0], op.MatMul(weights, attention.inputs[VALUE]))
    return weights


def probabilities(op: Ops, attention: ir.Node, queries: ir.Value) -> ir.Value:
    """`[tiles, heads, queries, keys]`, for all of an attention's queries or a slice of them."""
    shape = dims(operand(attention, QUERY))
    mask = attention.inputs[MASK] if len(attention.inputs) > MASK else None
    if (
        len(shape) != 4
        or shape[1] != dims(operand(attention, KEY))[1]
        or attention.attributes.get_int("is_causal", 0)
        or attention.attributes.get_float("softcap", 0.0)
        or any(attention.inputs[MASK + 1 :])
        or (mask is not None and mask.dtype == ir.DataType.BOOL)
    ):
        raise PassError(
            "lower_opset",
            f"{attention.name!r} is not plain bidirectional attention with an additive mask",
        )
    scale = attention.attributes.get_float("scale", shape[-1] ** -0.5)
    # Scaling the queries first keeps the product within half precision.
    keys = op.Transpose(attention.inputs[KEY], perm=[0, 1, 3, 2])
    logits = op.MatMul(op.Mul(queries, scale), keys)
    return op.Softmax(logits if mask is None else op.Add(logits, mask), axis=-1)


def adds_a_mask(node: ir.Node) -> bool:
    """Whether this is the Add of `probabilities`: logits first, then the mask."""
    readers = node.outputs[0].consumers()
    return node.op_type == "Add" and any(reader.op_type == "Softmax" for reader in readers)
