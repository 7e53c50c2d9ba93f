"""Cut an encoder into stages, so that selection can run in between.

stage 1:  pixels -> features, importance        stage 2:  features, the selection -> the rest
"""

from collections.abc import Sequence

import onnx_ir as ir

from focus_passes.editing import PassError, dims, finish, named, operand, upstream

Ports = tuple[Sequence[str], Sequence[str]]  # the names of a stage's inputs and outputs


def split_stages(model: ir.Model, ports: Sequence[Ports]) -> list[ir.Model]:
    """Requires that nothing else crosses a cut but sizes, which a stage's first input also has.

    The stages share their weights with `model`.
    """
    graph = model.graph
    stages = []
    for names in ports:
        inputs, outputs = (
            [named("split_stages", [*graph.inputs, *graph.outputs], name) for name in side]
            for side in names
        )
        earlier = upstream(inputs[:1]) - set(inputs)
        measured = [operand(node, 0) for node in graph if node.op_type == "Shape"]
        sized = [
            value
            for value in dict.fromkeys(measured)
            if value in earlier and dims(value)[:2] == dims(inputs[0])[:2]
        ]
        try:
            part = ir.convenience.extract(graph, [*inputs, *sized], outputs)
            for value in list(part.inputs)[len(inputs) :]:
                _measure_instead(value, part.inputs[0])
                part.inputs.remove(value)
        except ValueError as error:
            raise PassError(
                "split_stages", f"more than the hidden states leaves the source layers ({error})"
            ) from error
        stages.append(ir.Model(part, ir_version=model.ir_version, producer_name="focus-export"))
        finish(stages[-1])
    return stages


def _measure_instead(old: ir.Value, new: ir.Value) -> None:
    for node in old.consumers():
        if node.op_type != "Shape" or node.attributes.get_int("end", 0) not in (1, 2):
            raise ValueError(f"{old.name!r} does too")
        node.replace_input_with(0, new)
