"""Write half precision into the graph, as strongly typed TensorRT needs it.

Matrix products go to half precision, and other nodes follow their inputs. Norms, the residual
stream that feeds them, the graph's inputs and outputs, and whatever would overflow stay in fp32.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from focus_passes.editing import FLOAT, Ops, finish, operand
from focus_passes.lower_opset import adds_a_mask
from focus_passes.streaming import cast_lazily, largest

PRODUCTS = {"MatMul", "Gemm", "Conv", "DequantizeLinear"}
NORMS = {"LayerNormalization", "Pow", "ReduceMean"}  # spelt out, a norm starts with one of these
FP16_MAX = float(np.finfo(np.float16).max)


def set_precision(model: ir.Model, half: ir.DataType, overflowing: Collection[str] = ()) -> None:
    """Requires an fp32 graph with types. `overflowing` names values too large for `half`."""
    graph, op = model.graph, Ops(model.graph)
    converted: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def convert(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if (value, dtype) not in converted:
            if value.const_value is None:
                result = op.Cast(value, to=dtype)
            else:
                tensor = cast_lazily(value.const_value, dtype)
                result = ir.Value(name=f"{value.name}.{dtype.short_name()}", const_value=tensor)
                graph.register_initializer(result)
            result.dtype, result.shape = dtype, value.shape
            converted[value, dtype] = result
        return converted[value, dtype]

    for node in list(graph):
        computes_floats = node.outputs[0].dtype == FLOAT or node.op_type == "QuantizeLinear"
        if node.op_type in ("Cast", "Constant") or not computes_floats:
            continue
        operands = {
            index: value
            for index, value in enumerate(node.inputs)
            if value is not None and value.dtype in (FLOAT, half)
        }
        dtype = FLOAT if _needs_fp32(node, operands.values(), half, overflowing) else half
        for index, value in operands.items():
            if value.dtype != dtype:
                node.replace_input_with(index, convert(value, dtype))
        for output in node.outputs:
            if output.dtype == FLOAT:
                output.type = ir.TensorType(dtype)  # a new one, as clones share theirs

    for index, output in enumerate(graph.outputs):
        if output.dtype == half:
            name, output.name = output.name, f"{output.name}.{half.short_name()}"
            graph.outputs[index] = convert(output, FLOAT)
            graph.outputs[index].name = name
    finish(model)


def _needs_fp32(
    node: ir.Node, operands: Collection[ir.Value], half: ir.DataType, overflowing: Collection[str]
) -> bool:
    weights = [value.const_value for value in operands if value.const_value is not None]
    activations = [value for value in operands if value.const_value is None]
    if node.op_type in NORMS or any(v.name in overflowing for v in (*activations, *node.outputs)):
        return True
    if half == ir.DataType.FLOAT16 and any(largest(w) > FP16_MAX for w in weights):
        return True
    if node.op_type in PRODUCTS or node.op_type == "QuantizeLinear":
        return node.op_type == "Conv" and half == ir.DataType.BFLOAT16  # opset 20 has no such Conv
    if adds_a_mask(node):  # as the logits are, or attention would not fuse
        return operand(node, 0).dtype == FLOAT
    if node.op_type == "Concat" and operand(node, 0).is_graph_input():  # a cache
        return operand(node, 1).dtype == FLOAT
    if node.op_type == "Gather" and weights:
        return False  # a table of embeddings is as large as a product's weights
    feeds_norm = any(reader.op_type in NORMS for reader in node.outputs[0].consumers())
    return feeds_norm or any(value.dtype == FLOAT for value in activations)
