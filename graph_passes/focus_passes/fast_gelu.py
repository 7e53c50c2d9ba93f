"""Spell the tanh GELU with a sigmoid: the same function, as `(1 + tanh(u)) / 2 = sigmoid(2u)`.

Gelu(x, approximate="tanh")  ->  x * Sigmoid(x * (a + b * x^2))

OpenVINO's own tanh GELU takes a twelfth of SmolVLM's time on a CPU with AVX2.
"""

import math

import onnx_ir as ir

from focus_passes.editing import Ops, finish, operand, replace

LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = LINEAR * 0.044715


def gelu_as_sigmoid(model: ir.Model) -> None:
    op = Ops(model.graph)
    for node in list(model.graph):
        if node.op_type == "Gelu" and node.attributes.get_string("approximate") == "tanh":
            x = operand(node, 0)
            gate = op.Sigmoid(op.Mul(x, op.Add(op.Mul(op.Mul(x, x), CUBIC), LINEAR)))
            replace(model.graph, node.outputs[0], op.Mul(x, gate))
    finish(model)
