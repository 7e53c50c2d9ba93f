"""Cut a graph into pieces that run one after another, each with a bounded share of the weights."""

from collections.abc import Iterator

import onnx_ir as ir


def cut_into_pieces(model: ir.Model, most_weights: int) -> Iterator[ir.Model]:
    """Requires a sorted graph with types. A piece takes its inputs by name from earlier ones."""
    graph = model.graph
    groups: list[list[ir.Node]] = [[]]
    held = 0
    for node in graph:
        weights = [x.const_value for x in node.inputs if x is not None and x.is_initializer()]
        size = sum(weight.size for weight in weights if weight is not None)
        if size and held and held + size > most_weights:
            groups.append([])
            held = 0
        groups[-1].append(node)
        held += size
    for nodes in groups:
        inside = set(nodes)
        read = dict.fromkeys(x for node in nodes for x in node.inputs if x is not None)
        inputs = [x for x in read if not x.is_initializer() and x.producer() not in inside]
        outputs = [
            value
            for node in nodes
            for value in node.outputs
            if value.is_graph_output() or not inside.issuperset(value.consumers())
        ]
        yield ir.Model(ir.convenience.extract(graph, inputs, outputs), ir_version=model.ir_version)
