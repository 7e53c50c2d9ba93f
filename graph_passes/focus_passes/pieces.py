"""Cut a graph into pieces that run one after another, each with a bounded share of the weights."""

from collections.abc import Iterator

import onnx_ir as ir


def cut_into_pieces(model: ir.Model, most_weights: int) -> Iterator[ir.Model]:
    """Requires a sorted graph with types. A piece takes its inputs by name from earlier ones."""
    graph = model.graph
    # What comes from weights alone is computed in the piece that reads it, and never handed on.
    weights = {
        x: x.const_value.size for x in graph.initializers.values() if x.const_value is not None
    }
    groups: list[list[ir.Node]] = [[]]
    held = 0
    for node in graph:
        inputs = [x for x in node.inputs if x is not None]
        size = sum(weights.get(x, 0) for x in inputs)
        if all(x in weights for x in inputs):
            weights |= dict.fromkeys(node.outputs, size)
            continue
        if size and held and held + size > most_weights:
            groups.append([])
            held = 0
        groups[-1].append(node)
        held += size
    for nodes in groups:
        inside = set(nodes)
        read = dict.fromkeys(x for node in nodes for x in node.inputs if x is not None)
        inputs = [x for x in read if x not in weights and x.producer() not in inside]
        outputs = [
            value
            for node in nodes
            for value in node.outputs
            if value.is_graph_output() or not inside.issuperset(value.consumers())
        ]
        yield ir.Model(ir.convenience.extract(graph, inputs, outputs), ir_version=model.ir_version)
