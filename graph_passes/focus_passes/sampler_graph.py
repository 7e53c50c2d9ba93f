"""The sampler's commit rule as a graph: each masked row proposes a token, and the surest are kept.

The vocabulary is cut into groups. A proposal takes a group and then a member by the Gumbel-max
rule, which draws from the same distribution as one draw over all tokens, but needs some 800 random
numbers a row and not 130,000.
"""

import numpy as np
import onnx_ir as ir

from focus_passes.editing import FLOAT, INT32, Ops, add_output, dims, finish, typed
from focus_passes.lower_opset import IR_VERSION, OPSET

NEVER = -1e9  # a logit; finite, so that no difference is NaN
COLDEST = 1e-20


def sampler_graph(vocabulary: int, mask_id: int, group_size: int) -> ir.Model:
    """docs/engine-folder.md lists the tensors."""
    groups = -(-vocabulary // group_size)
    inputs = logits, ids, rows, counts, temperature, noise, total, threshold = (
        typed("logits", FLOAT, ["batch", "rows", vocabulary]),
        typed("ids", INT32, ["batch", "length"]),
        typed("rows", INT32, ["rows", "batch"]),
        typed("counts", INT32, ["batch"]),
        typed("temperature", FLOAT, [1]),
        typed("noise", FLOAT, ["rows", groups + group_size]),
        typed("total", FLOAT, ["batch"]),
        typed("threshold", FLOAT, [1]),
    )
    graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": OPSET}, name="sampler")
    op = Ops(graph)
    tokens, odds = _propose(op, logits, temperature, noise, mask_id, group_size)
    rows = op.Transpose(rows, perm=[1, 0])
    next_ids, next_rows = _commit(op, ids, rows, tokens, odds, counts, threshold)
    next_total = op.Add(total, op.ReduceSum(logits, [1, 2], keepdims=0))
    add_output(graph, next_ids, "next_ids", INT32, ["batch", "length"])
    add_output(graph, op.Transpose(next_rows, perm=[1, 0]), "next_rows", INT32, ["rows", "batch"])
    add_output(graph, next_total, "next_total", FLOAT, ["batch"])
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="focus-export")
    finish(model)
    return model


def _propose(
    op: Ops, logits: ir.Value, temperature: ir.Value, noise: ir.Value, mask_id: int, size: int
) -> tuple[ir.Value, ir.Value]:
    """Each row's token and its log-odds."""
    vocabulary = dims(logits)[2]
    groups = -(-vocabulary // size)
    # Proposing the mask would leave a place unfilled.
    barred = np.zeros(groups * size, np.float32)
    barred[mask_id] = barred[vocabulary:] = NEVER
    padding = groups * size - vocabulary
    padded = op.Pad(logits, [0, 0, 0, 0, 0, padding]) if padding else logits
    grouped = op.Reshape(op.Add(padded, barred), [0, 0, groups, size])

    def log_sum_exp(below_peak: ir.Value) -> ir.Value:
        return op.Log(op.ReduceSum(op.Exp(below_peak), [-1], keepdims=0))

    peaks = op.ReduceMax(grouped, [-1], keepdims=0)  # [batch, rows, groups]
    below = op.Sub(grouped, op.Unsqueeze(peaks, [3]))
    tempered = log_sum_exp(op.Mul(below, op.Reciprocal(op.Max(temperature, COLDEST))))
    group_noise, member_noise = op.node("Split", [noise, [groups, size]], {"axis": 1}, 2).outputs
    group = op.ArgMax(op.Add(peaks, op.Mul(temperature, op.Add(tempered, group_noise))), axis=2)
    whole_group = op.Expand(op.Unsqueeze(group, [3]), [1, 1, 1, size])
    members = op.Squeeze(op.GatherElements(grouped, whole_group, axis=2), [2])
    member = op.ArgMax(op.Add(members, op.Mul(temperature, member_noise)), axis=2)

    # Log-odds rank as probabilities do, and unlike them never round to a tie at 1 in fp32.
    rivals = op.Concat(
        op.Where(op.Equal(np.arange(groups), group), NEVER, op.Add(peaks, log_sum_exp(below))),
        op.Where(op.Equal(np.arange(size), member), NEVER, members),
        op.Slice(logits, [mask_id], [mask_id + 1], [2]),
        axis=2,
    )
    best_rival = op.ReduceMax(rivals, [-1])
    lead = op.Squeeze(op.Sub(op.GatherElements(members, member, axis=2), best_rival), [2])
    odds = op.Sub(lead, log_sum_exp(op.Sub(rivals, best_rival)))
    tokens = op.Cast(op.Squeeze(op.Add(op.Mul(group, size), member), [2]), to=INT32)
    return tokens, odds


def _commit(
    op: Ops,
    ids: ir.Value,
    rows: ir.Value,
    tokens: ir.Value,
    odds: ir.Value,
    counts: ir.Value,
    threshold: ir.Value,
) -> tuple[ir.Value, ir.Value]:
    """The new ids, and the rows that stay masked, moved to the front.

    Ranks are counted, as TopK needs one K for the whole batch and leaves ties to the backend.
    """
    none = op.constant(-1, INT32)
    slots, positions = op.indices(rows, 1), op.indices(ids, 1)

    def mine(value: ir.Value) -> ir.Value:  # [batch, rows, 1]
        return op.Unsqueeze(value, [-1])

    def theirs(value: ir.Value) -> ir.Value:  # [batch, 1, rows]
        return op.Unsqueeze(value, [-2])

    def count(pairs: ir.Value) -> ir.Value:
        return op.ReduceSum(op.Cast(pairs, to=INT32), [2], keepdims=0)

    def scatter(values: ir.Value, chosen: ir.Value, places: ir.Value, over: ir.Value) -> ir.Value:
        """-1 where nothing lands."""
        lands = op.Equal(mine(op.Where(chosen, places, none)), over)
        return op.ReduceMax(op.Where(lands, mine(values), none), [1], keepdims=0)

    live = op.Greater(rows, none)
    earlier = op.Less(theirs(slots), mine(slots))
    ahead = op.Or(
        op.Greater(theirs(odds), mine(odds)), op.And(op.Equal(theirs(odds), mine(odds)), earlier)
    )
    scheduled = op.Less(count(op.And(ahead, theirs(live))), mine(counts))
    committed = op.And(live, op.Or(scheduled, op.Greater(odds, threshold)))
    staying = op.And(live, op.Not(committed))
    filled = scatter(tokens, committed, rows, positions)
    next_rows = scatter(rows, staying, count(op.And(theirs(staying), earlier)), slots)
    return op.Where(op.Greater(filled, none), filled, ids), next_rows
