"""Classifier-free guidance: run a second copy of each sequence with its prompt masked.

u + (scale + 1) * (c - u) is a weighted sum, and the LM head is linear. So the copies are mixed
before the head, which then runs once.
"""

import onnx_ir as ir

from focus_passes.editing import (
    FLOAT,
    INT32,
    Ops,
    PassError,
    dims,
    finish,
    named,
    operand,
    redirect,
    typed,
    upstream,
)


def add_guidance(model: ir.Model, mask_id: int) -> None:
    """Adds `guidance` `[copies]`: each copy's weight. `[1]` is none, `[scale + 1, -scale]` guides.

    Requires the shift input, the tap and pruned rows. `activations` are those of the first copy.
    """
    graph, op = model.graph, Ops(model.graph)
    inputs = ids, present, answer, positions, rows = [
        named("add_guidance", graph.inputs, name)
        for name in ("ids", "present", "answer", "positions", "rows")
    ]
    activations = named("add_guidance", graph.outputs, "activations")
    hidden = _before_head(named("add_guidance", graph.outputs, "logits"))
    readers = {value: list(value.uses()) for value in (*inputs, hidden)}
    batch = dims(ids)[0]
    for value in upstream([hidden, activations]) - set(graph.inputs):
        if value.shape is not None:  # from the inputs to the head, copies count as sequences
            value.shape = ir.Shape(["sequences" if d == batch else d for d in value.shape])
    guidance = typed("guidance", FLOAT, ["copies"])
    graph.inputs.append(guidance)
    copies = op.Shape(guidance)

    def copied(value: ir.Value) -> ir.Value:
        return op.Expand(value, op.Concat(copies, [1, 1], axis=0))

    def stacked(value: ir.Value) -> ir.Value:
        return op.Flatten(value, axis=2)

    is_first = op.Equal(op.indices(guidance, 0), op.constant(0, INT32))
    shown = op.Or(op.Unsqueeze(is_first, [1, 2]), answer)
    by_copy = op.Reshape(
        hidden, op.Concat(copies, [-1], op.Slice(op.Shape(hidden), [1], [3]), axis=0)
    )
    replacements = {
        ids: stacked(op.Where(shown, ids, op.constant(mask_id, INT32))),
        present: stacked(copied(present)),
        answer: stacked(copied(answer)),
        positions: stacked(copied(positions)),
        rows: op.Flatten(op.Transpose(copied(rows), perm=[1, 0, 2]), axis=1),
        hidden: op.ReduceSum(op.Mul(by_copy, op.Unsqueeze(guidance, [1, 2, 3])), [0], keepdims=0),
    }
    redirect(readers, replacements)

    first = op.Slice(activations, [0], op.Slice(op.Shape(ids), [0], [1]), [0])
    first.type, first.shape = activations.type, ir.Shape([batch, *dims(activations)[1:]])
    graph.outputs[graph.outputs.index(activations)] = first
    activations.name, first.name = None, "activations"
    finish(model)


def _before_head(logits: ir.Value) -> ir.Value:
    """The head is one MatMul, or several side by side."""
    node = logits.producer()
    if node is not None and node.op_type == "Concat":
        node = operand(node, 0).producer()
    if node is None or node.op_type != "MatMul":
        raise PassError("add_guidance", "the logits are not the result of a MatMul")
    return operand(node, 0)
