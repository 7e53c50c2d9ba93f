"""Instrument a graph to report how large its activations get."""

import onnx_ir as ir

from focus_passes.editing import FLOAT, Ops, add_output, placed_after
from focus_passes.lower_opset import adds_a_mask


def tap_ranges(model: ir.Model) -> list[str]:
    """Adds `ranges`: the largest magnitude in each fp32 activation. Returns their names."""
    graph, op = model.graph, Ops(model.graph)
    names, peaks, activations = [], [], set(graph.inputs)
    masks = _masks(graph)
    for node in list(graph):
        value = node.outputs[0]
        if activations.isdisjoint(node.inputs):
            continue
        activations.update(node.outputs)
        if value.dtype != FLOAT or value in masks:
            continue
        with placed_after(node):
            peaks.append(op.ReduceMax(op.Abs(op.Reshape(value, [-1]))))
        names.append(str(value.name))
    add_output(graph, op.Concat(*peaks, axis=0), "ranges", FLOAT, [len(names)])
    return names


def _masks(graph: ir.Graph) -> set[ir.Value]:
    """Masks and masked logits, which are large on purpose."""
    adds = [node for node in graph if adds_a_mask(node)]
    found, pending = {node.outputs[0] for node in adds}, [node.inputs[1] for node in adds]
    while pending:
        if (value := pending.pop()) is not None and value.dtype == FLOAT and value not in found:
            found.add(value)
            pending += node.inputs if (node := value.producer()) else ()
    return found
