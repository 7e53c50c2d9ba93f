"""The CPU form of DPP selection, as an ONNX graph that any host can run.

Greedy MAP on `diag(q) S diag(q)` is a pivoted Cholesky factorisation of the similarity `S`: a
token's gain is `q^2` times its residual, the part of it that the picks so far do not explain. A
Loop factors one panel of pivots at a time and then updates `S` with one matrix product.
"""

import numpy as np
import onnx_ir as ir

from focus_passes.editing import FLOAT, Ops, add_output, typed
from focus_passes.lower_opset import IR_VERSION, OPSET

INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64

SPENT = 1e-4  # a token with at most this residual adds nothing new
PANEL = 32


def dpp_graph(*, has_cls: bool) -> ir.Model:
    """One tile: `importance` `[tokens]`, `features` `[tokens, width]`, `count` `[1]` -> `slots`.

    `slots` holds `count` tokens in the order picked. With `has_cls` one more follows: token 0 if
    it was not picked, else -1.
    """
    importance = typed("importance", FLOAT, ["tokens"])
    features = typed("features", FLOAT, ["tokens", "width"])
    count = typed("count", INT64, [1])
    graph = ir.Graph(
        [importance, features, count], [], nodes=[], opset_imports={"": OPSET}, name="dpp"
    )
    op = Ops(graph)

    norms = op.Sqrt(op.ReduceSumSquare(features, [1]))
    unit = op.Div(features, op.Max(norms, 1e-30))
    weights = op.Unsqueeze(op.Mul(importance, importance), [0])  # [1, tokens]
    usable = op.And(op.Greater(op.Transpose(norms), 0.0), op.Greater(weights, 0.0))
    # The similarity's rank is at most the width, so every token is spent after that many picks.
    steps = op.Min(count, op.Shape(features, start=1))
    panels = op.Squeeze(op.Div(op.Add(steps, PANEL - 1), PANEL))
    start = [op.Gemm(unit, unit, transB=1), op.Cast(usable, to=FLOAT), op.Mul(weights, 0.0)]
    loop = op.node("Loop", [panels, None, *start], {"body": _panel(weights)}, outputs=5)
    *_, pivots, pivot_residuals = loop.outputs

    unspent = op.Greater(op.Reshape(pivot_residuals, [-1]), SPENT)
    picks = op.Compress(op.Reshape(pivots, [-1]), unspent)
    others = op.ScatterElements(importance, picks, op.Expand(-np.inf, op.Shape(picks)))
    by_importance = op.node("TopK", [others, count], {}, outputs=2).outputs[1]
    slots = op.Slice(op.Concat(picks, by_importance, axis=0), [0], count)
    if has_cls:
        spare = op.Where(op.Equal(op.ReduceMin(slots), 0), [-1], [0])
        slots = op.Concat(slots, spare, axis=0)
    add_output(graph, op.Cast(slots, to=INT32), "slots", INT32, ["kept"])
    return _with_unique_names(ir.Model(graph, ir_version=IR_VERSION, producer_name="focus-export"))


def _panel(weights: ir.Value) -> ir.Graph:
    """The Loop's body. Its steps are unrolled, as an inner Loop would cost more than they do.

    Picking a token brings its own residual to zero, so it is spent and never picked again. Once
    all are spent the pivots are meaningless, and their residuals say so.
    """
    inputs = [
        typed("panel", INT64, []),
        typed("go_on", ir.DataType.BOOL, []),
        typed("similarity", FLOAT, ["tokens", "tokens"]),
        typed("residuals", FLOAT, [1, "tokens"]),
        typed("factor", FLOAT, [None, "tokens"]),
    ]
    body = ir.Graph(inputs, [], nodes=[], name="panel")
    op = Ops(body)
    _, go_on, similarity, residuals, previous = inputs
    similarity = op.Gemm(previous, previous, similarity, transA=1, alpha=-1.0)

    factor, pivots, pivot_residuals = None, [], []  # factor: [picks in this panel, tokens]
    for _step in range(PANEL):
        gains = op.Mul(op.ThresholdedRelu(residuals, alpha=SPENT), weights)
        pivots.append(op.ArgMax(gains, axis=1, keepdims=0))
        pivot_residuals.append(op.Gather(residuals, pivots[-1], axis=1))
        row = op.Gather(similarity, pivots[-1])
        if factor is not None:
            row = op.Gemm(op.Gather(factor, pivots[-1], axis=1), factor, row, transA=1, alpha=-1.0)
        row = op.Div(row, op.Sqrt(pivot_residuals[-1]))
        factor = row if factor is None else op.Concat(factor, row, axis=0)
        residuals = op.Sub(residuals, op.Mul(row, row))

    assert factor is not None
    add_output(body, op.Identity(go_on), "going_on", ir.DataType.BOOL, [])
    add_output(body, similarity, "next_similarity", FLOAT, ["tokens", "tokens"])
    add_output(body, residuals, "next_residuals", FLOAT, [1, "tokens"])
    add_output(body, factor, "next_factor", FLOAT, [PANEL, "tokens"])
    add_output(body, op.Concat(*pivots, axis=0), "pivots", INT64, [PANEL])
    add_output(body, op.Concat(*pivot_residuals, axis=0), "pivot_residuals", FLOAT, [PANEL, 1])
    return body


def _with_unique_names(model: ir.Model) -> ir.Model:
    """Each graph numbers its own values, but a Loop's body may not reuse an outer name."""
    for number, node in enumerate(model.graph.all_nodes()):
        for index, value in enumerate(node.outputs):
            if not value.is_graph_output():
                value.name = f"v{number}_{index}"
    return model
