"""The CPU form of DPP selection, as an ONNX graph that any host can run.

Greedy MAP on `diag(q) S diag(q)` is a pivoted Cholesky factorisation of the similarity `S`: a
token's gain is `q^2` times its residual, the part of it that the picks so far do not explain.

Gains only fall. So a round of the Loop picks among the best candidates alone, for as long as the
pick beats the best gain that any other token had. It then updates every token with one matrix
product. The result is exact, and no `tokens x tokens` matrix is formed.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from focus_passes.editing import BOOL, FLOAT, INT32, INT64, Ops, add_output, name_uniquely, typed
from focus_passes.lower_opset import IR_VERSION, OPSET

SPENT = 1e-4  # a token with at most this residual adds nothing new
CANDIDATES = 96
PANEL = 32  # the most picks in a round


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
    weights = op.Mul(importance, importance)
    usable = op.And(op.Greater(op.Squeeze(norms, [1]), 0.0), op.Greater(weights, 0.0))
    # The similarity's rank is at most the width, so every token is spent after that many picks.
    steps = op.Min(count, op.Shape(features, start=1))
    start = [op.Cast(usable, to=FLOAT), op.Expand(0.0, op.Shape(norms)), np.zeros(0, np.int64)]
    body = _round(unit, weights, steps)
    picks = op.node("Loop", [None, True, *start], {"body": body}, outputs=3).outputs[2]

    others = op.ScatterElements(importance, picks, op.Expand(-np.inf, op.Shape(picks)))
    slots = op.Slice(op.Concat(picks, _top(op, others, count)[1], axis=0), [0], count)
    if has_cls:
        spare = op.Where(op.Equal(op.ReduceMin(slots), 0), [-1], [0])
        slots = op.Concat(slots, spare, axis=0)
    add_output(graph, op.Cast(slots, to=INT32), "slots", INT32, ["kept"])
    name_uniquely(graph)
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="focus-export")


def _round(unit: ir.Value, weights: ir.Value, steps: ir.Value) -> ir.Graph:
    inputs = [
        typed("round", INT64, []),
        typed("go_on", BOOL, []),
        typed("residuals", FLOAT, ["tokens"]),
        typed("factor", FLOAT, ["tokens", None]),
        typed("picks", INT64, [None]),
    ]
    body = ir.Graph(inputs, [], nodes=[], name="round")
    op = Ops(body)
    residuals, factor, picks = inputs[2:]

    # The zero is the bar when every token is a candidate.
    gains = op.Concat(_gains(op, residuals, weights), [0.0], axis=0)
    best, ranked = _top(op, gains, op.Min(op.Shape(gains), [CANDIDATES + 1]))
    ranked = op.Min(op.Slice(ranked, [0], [-1]), op.Sub(op.Shape(residuals), 1))  # were any NaN
    candidates = _top(op, ranked, op.Shape(ranked), largest=0)[0]  # so a tie goes to the lower

    def unexplained(rows: ir.Value | None, columns: ir.Value) -> ir.Value:
        """That part of `S - factor factor^T`. No `rows` means all."""
        left = [whole if rows is None else op.Gather(whole, rows) for whole in (unit, factor)]
        similarity = op.Gemm(left[0], op.Gather(unit, columns), transB=1)
        return op.Gemm(left[1], op.Gather(factor, columns), similarity, transB=1, alpha=-1.0)

    pivots, pivot_gains, solver = _panel(
        op,
        unexplained(candidates, candidates),
        op.Gather(residuals, candidates),
        op.Gather(weights, candidates),
    )
    bars = op.Mul(op.Gather(best, -1), [0.0] + [1.0] * (PANEL - 1))  # the first is the best of all
    sound = op.Concat(op.Cast(op.Greater(pivot_gains, bars), to=FLOAT), [0.0], axis=0)
    taken = op.ArgMin(sound)
    pivots = op.Slice(pivots, [0], taken)
    picked = op.Gather(candidates, pivots)
    solver = op.Gather(op.Slice(solver, [0], taken), pivots, axis=1)
    columns = op.Gemm(unexplained(None, picked), solver, transB=1)

    residuals = op.Sub(residuals, op.ReduceSumSquare(columns, [1], keepdims=0))
    residuals = op.ScatterElements(residuals, picked, op.Expand(0.0, taken))
    picks = op.Concat(picks, picked, axis=0)
    go_on = op.And(op.Greater(taken, 0), op.Less(op.Shape(picks), steps))
    add_output(body, op.Squeeze(go_on), "going_on", BOOL, [])
    add_output(body, residuals, "next_residuals", FLOAT, ["tokens"])
    add_output(body, op.Concat(factor, columns, axis=1), "next_factor", FLOAT, ["tokens", None])
    add_output(body, picks, "next_picks", INT64, [None])
    return body


def _panel(
    op: Ops, similarity: ir.Value, residuals: ir.Value, weights: ir.Value
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """PANEL picks among the candidates, unrolled, as an inner Loop would cost more than they do.

    Returns the pivots, their gains, and the row operations that made the factor, which an identity
    beside the similarity records. Once all are spent the pivots are meaningless, and gain nothing.
    """
    size = op.Shape(residuals)
    table = op.Concat(similarity, op.EyeLike(similarity), axis=1)
    residuals, weights = (
        op.Unsqueeze(op.Concat(row, op.Expand(0.0, size), axis=0), [0])
        for row in (residuals, weights)
    )
    factor, pivots, pivot_residuals = None, [], []
    for _step in range(PANEL):
        pivots.append(op.ArgMax(_gains(op, residuals, weights), axis=1, keepdims=0))
        pivot_residuals.append(op.Gather(residuals, pivots[-1], axis=1))
        row = op.Gather(table, pivots[-1])
        if factor is not None:
            row = op.Gemm(op.Gather(factor, pivots[-1], axis=1), factor, row, transA=1, alpha=-1.0)
        row = op.Div(row, op.Sqrt(pivot_residuals[-1]))
        factor = row if factor is None else op.Concat(factor, row, axis=0)
        residuals = op.Sub(residuals, op.Mul(row, row))
    order = op.Concat(*pivots, axis=0)
    gains = _gains(op, op.Concat(*pivot_residuals, axis=1), op.Gather(weights, order, axis=1))
    return order, op.Squeeze(gains, [0]), op.Slice(factor, size, [2 * CANDIDATES], [1])


def _gains(op: Ops, residuals: ir.Value, weights: ir.Value) -> ir.Value:
    return op.Mul(op.ThresholdedRelu(residuals, alpha=SPENT), weights)


def _top(op: Ops, values: ir.Value, count: ir.Value, largest: int = 1) -> Sequence[ir.Value]:
    """The values and their indices. Of equals, the lower index comes first."""
    return op.node("TopK", [values, count], {"largest": largest}, outputs=2).outputs
