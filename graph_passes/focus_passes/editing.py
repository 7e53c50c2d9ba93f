"""What the passes share: their error, and a short way to write nodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, ShapeInferencePass

from focus_passes.dead_layers import drop_dead_layers

BOOL = ir.DataType.BOOL
FLOAT = ir.DataType.FLOAT
INT32 = ir.DataType.INT32
INT64 = ir.DataType.INT64

# Finite, so that a fused softmax never meets inf - inf, and within fp16 when added to a logit.
HIDDEN = -30000.0


class PassError(ValueError):
    """A graph lacks what a pass requires."""

    def __init__(self, pass_name: str, reason: str) -> None:
        super().__init__(f"{pass_name}: {reason}")


class Ops:
    """Appends to a graph: `op.Add(x, 1.0)`. Python floats become fp32 and ints int64 constants."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return lambda *inputs, **attributes: self.node(op_type, inputs, attributes).outputs[0]

    def node(
        self, op_type: str, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int = 1
    ) -> ir.Node:
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        return ir.node(op_type, values, dict(attributes), num_outputs=outputs, graph=self.graph)

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> ir.Value:
        array = np.asarray(data, None if dtype is None else dtype.numpy())
        tensor = ir.tensor(array.astype(np.float32) if array.dtype == np.float64 else array)
        value = self.node("Constant", [], {"value": tensor}).outputs[0]
        value.const_value, value.dtype, value.shape = tensor, tensor.dtype, ir.Shape(array.shape)
        return value

    def indices(self, source: ir.Value, axis: int) -> ir.Value:
        """0, 1, ... along an axis of `source`, in int32."""
        return self.Range(np.int32(0), self.size(source, axis), np.int32(1))

    def size(self, source: ir.Value, axis: int) -> ir.Value:
        return self.Cast(self.Gather(self.Shape(source), axis), to=INT32)


def typed(name: str, dtype: ir.DataType, shape: Sequence[Any]) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))


def add_input(graph: ir.Graph, name: str, dtype: ir.DataType, shape: Sequence[Any]) -> ir.Value:
    graph.inputs.append(value := typed(name, dtype, shape))
    return value


def add_output(
    graph: ir.Graph, value: ir.Value, name: str, dtype: ir.DataType, shape: Sequence[Any]
) -> None:
    value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)
    graph.outputs.append(value)


def named(pass_name: str, values: Sequence[ir.Value], name: str) -> ir.Value:
    for value in values:
        if value.name == name:
            return value
    raise PassError(pass_name, f"the graph has no {name!r}, only {[v.name for v in values]}")


def dims(value: ir.Value) -> list[Any]:
    if value.shape is None:
        raise PassError("shape inference", f"the shape of {value.name!r} is unknown")
    return list(value.shape)


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that computes `value`, if it is of one of these types."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types else None


def operand(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    if value is None:
        raise PassError("graph check", f"{node.op_type} node {node.name!r} lacks input {index}")
    return value


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def replace_uses(old: ir.Value, build: Callable[[ir.Value], ir.Value]) -> None:
    """Put what `build` makes of a value between it and its readers."""
    uses = list(old.uses())
    new = build(old)
    for reader, index in uses:
        reader.replace_input_with(index, new)


@contextmanager
def placed_after(source: ir.Node) -> Iterator[None]:
    """Nodes that are added meanwhile go right after `source`, so that its result is freed soon."""
    graph = source.graph
    assert graph is not None
    last = graph[-1]
    yield
    added = []
    while graph[-1] is not last:
        added.append(graph[-1])
        graph.remove(graph[-1])
    graph.insert_after(source, reversed(added))


def redirect(
    readers: Mapping[ir.Value, Sequence[Any]], replacements: Mapping[ir.Value, ir.Value]
) -> None:
    """`readers` were listed before the replacements, which read the old values, were built."""
    for value, replacement in replacements.items():
        for reader, index in readers[value]:
            reader.replace_input_with(index, replacement)


def upstream(values: Iterable[ir.Value | None]) -> set[ir.Value]:
    """These values, and all that they are computed from."""
    found: set[ir.Value] = set()
    pending = list(values)
    while pending:
        if (value := pending.pop()) is not None and value not in found:
            found.add(value)
            pending += node.inputs if (node := value.producer()) is not None else ()
    return found


def replace(graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
    """Put a newly built value in the place of `old`, under its name."""
    new.name, new.type, new.shape = old.name, old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(old.producer() or [], safe=True)


def name_uniquely(graph: ir.Graph) -> None:
    """Each graph numbers its own nodes, but a Loop's body may not reuse an outer name."""
    for number, node in enumerate(graph.all_nodes()):
        node.name = f"{node.op_type}_{number}"
        for index, value in enumerate(node.outputs):
            if not value.is_graph_output():
                value.name = f"v{number}_{index}"


def finish(model: ir.Model) -> None:
    """Leave an edited model sorted, without dead nodes, and with every value typed."""
    model.graph.sort()
    drop_dead_layers(model)
    NameFixPass()(model)
    ShapeInferencePass(strict_mode=True)(model)
