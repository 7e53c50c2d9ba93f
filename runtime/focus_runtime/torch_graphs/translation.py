"""Turn an ONNX graph into straight-line calls of the operator tables."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import fx

from focus_runtime.errors import UnavailableError
from focus_runtime.torch_graphs import operators, sizes

INDICES = (ir.DataType.INT32, ir.DataType.INT64)
MOST_SIZES = 8


def translate(graph: ir.Graph, device: torch.device) -> fx.GraphModule:
    """The module takes and gives tensors in the graph's order."""
    return _Translation(device).module(graph)


class _Translation:
    def __init__(self, device: torch.device) -> None:
        self._device, self._root, self._calls = device, torch.nn.Module(), fx.Graph()
        self._tensors: dict[ir.Value, fx.Node] = {}
        self._sizes: dict[ir.Value, fx.Node] = {}  # what is computed from shapes alone

    def module(
        self, graph: ir.Graph, outer: Sequence[tuple[ir.Value, bool]] = ()
    ) -> fx.GraphModule:
        """`outer` are the further inputs of a loop's body, and whether each is a size."""
        for number, (value, is_size) in enumerate([*((x, False) for x in graph.inputs), *outer]):
            (self._sizes if is_size else self._tensors)[value] = self._calls.placeholder(
                f"x{number}"
            )
        for node in graph:
            self._add(node)
        self._calls.output([self._tensor(value) for value in graph.outputs])
        module = fx.GraphModule(self._root, self._calls)
        module.graph.eliminate_dead_code()  # what a fused attention has replaced
        module.recompile()
        return module

    def _add(self, node: ir.Node) -> None:
        kind, inputs, result = node.op_type, list(node.inputs), node.outputs[0]
        if kind == "Constant":
            result.const_value = ir.convenience.get_const_tensor(result)
        elif kind == "Shape":
            self._sizes[result] = self._call(sizes.shape, [self._tensor(inputs[0])], node)
        elif kind in sizes.SIZE_OPERATORS and self._gives_a_size(node):
            arguments = [self._number(x) for x in inputs]
            self._sizes[result] = self._call(sizes.SIZE_OPERATORS[kind], arguments, node)
        elif kind == "MatMul" and (parts := _attention_of(node)):
            arguments = [self._tensor(x) for x in parts]
            self._tensors[result] = self._call(operators.attention, arguments)
        elif kind == "Loop":
            self._unpack(node, self._loop(node))
        elif kind in operators.OPERATORS:
            numbers = operators.NUMBERS.get(kind, ())
            arguments = [
                (self._number if n in numbers else self._tensor)(x) for n, x in enumerate(inputs)
            ]
            call = self._tensors[result] = self._call(operators.OPERATORS[kind], arguments, node)
            if kind == "Range":
                call.kwargs = {"dtype": _type_of(result), "device": self._device}
            elif kind == "Split":
                self._unpack(node, call)
        else:
            raise _refusal(f"has no {kind} operator")

    def _call(
        self, function: Callable[..., Any], arguments: Sequence[Any], node: ir.Node | None = None
    ) -> fx.Node:
        attributes = {name: given.value for name, given in node.attributes.items()} if node else {}
        for name, usual in operators.ONLY_DEFAULT.items():
            if attributes.pop(name, usual) != usual:
                raise _refusal(f"takes {name} only as {usual}")
        return self._calls.create_node("call_function", function, tuple(arguments), attributes, "v")

    def _unpack(self, node: ir.Node, results: fx.Node) -> None:
        for index, value in enumerate(node.outputs):
            self._tensors[value] = self._call(operator.getitem, [results, index])

    def _gives_a_size(self, node: ir.Node) -> bool:
        def is_size(value: ir.Value | None) -> bool:
            if value is None or value in self._sizes:
                return True
            known = value.const_value
            return known is not None and known.dtype in INDICES and known.size <= MOST_SIZES

        ranks = [x.shape for x in (*node.inputs, node.outputs[0]) if x is not None]
        flat = all(shape is None or len(shape) < 2 for shape in ranks)
        return flat and node.outputs[0].dtype in INDICES and all(map(is_size, node.inputs))

    def _number(self, value: ir.Value | None) -> Any:
        if value is None or value in self._sizes:
            return value and self._sizes[value]
        if value.const_value is None:
            raise _refusal(f"needs {value.name} to be a constant or a size")
        return value.const_value.numpy().tolist()

    def _tensor(self, value: ir.Value | None) -> Any:
        if value is None:
            return None
        if value not in self._tensors:
            if value in self._sizes:
                arguments = self._sizes[value], _type_of(value), self._device
                self._tensors[value] = self._call(sizes.as_tensor, arguments)
            else:
                assert value.const_value is not None
                self._tensors[value] = self._weight(value.const_value)
        return self._tensors[value]

    def _weight(self, tensor: ir.TensorProtocol) -> fx.Node:
        is_packed, shape = tensor.dtype == ir.DataType.INT4, list(tensor.shape.numpy())
        dtype = torch.int8 if is_packed else operators.TYPES[tensor.dtype]
        flat = torch.frombuffer(bytearray(tensor.tobytes()), dtype=dtype).to(self._device)
        if isinstance(tensor, ir.ExternalTensor):
            tensor.release()
        name = f"weight{len(self._calls.nodes)}"
        self._root.register_buffer(name, flat if is_packed else flat.reshape(shape))
        weight = self._calls.get_attr(name)
        return self._call(operators.unpack_int4, [weight, shape]) if is_packed else weight

    def _loop(self, node: ir.Node) -> fx.Node:
        trips, condition, *carried = node.inputs
        body = node.attributes["body"].as_graph()
        if trips is None or condition is not None or body.inputs[0].uses() or body.inputs[1].uses():
            raise _refusal("runs a Loop only for a number of trips")
        read = dict.fromkeys(x for inner in body for x in inner.inputs if x is not None)
        outer = [
            (x, x in self._sizes) for x in read if x.graph is not body and x.const_value is None
        ]
        name = f"loop{len(self._calls.nodes)}"
        self._root.add_module(name, _Loop(_Translation(self._device).module(body, outer)))
        given = [self._number(x) if is_size else self._tensor(x) for x, is_size in outer]
        return self._calls.call_module(
            name, (self._number(trips), [self._tensor(x) for x in carried], given)
        )


class _Loop(torch.nn.Module):
    """Its body is compiled apart: unrolled, it would be compiled anew for each number of trips."""

    def __init__(self, body: fx.GraphModule) -> None:
        super().__init__()
        self.body = torch.compile(body)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, trips: int, carried: list[Any], outer: list[Any]) -> list[Any]:
        scanned = []
        for _ in range(trips):
            _, *results = self.body(None, None, *carried, *outer)
            carried = results[: len(carried)]
            scanned.append(results[len(carried) :])
        return [*carried, *map(torch.stack, zip(*scanned, strict=True))]


def _attention_of(mixing: ir.Node) -> list[ir.Value | None] | None:
    """The q, k^T, v and mask of `MatMul(Softmax(MatMul(q, k^T) + mask), v)`, if nothing taps it."""

    def source(node: ir.Node | None, kind: str) -> ir.Node | None:
        value = node.inputs[0] if node else None
        found = value.producer() if value is not None and len(value.uses()) == 1 else None
        return found if found and found.op_type == kind else None

    softmax = source(mixing, "Softmax")
    masking = source(softmax, "Add")
    logits = source(masking or softmax, "MatMul")
    if not (softmax and logits) or softmax.attributes.get_int("axis", -1) != -1:
        return None
    return [*logits.inputs, mixing.inputs[1], masking.inputs[1] if masking else None]


def _type_of(value: ir.Value) -> torch.dtype:
    return operators.TYPES[value.dtype or ir.DataType.INT64]


def _refusal(reason: str) -> UnavailableError:
    return UnavailableError(f"The torch backend {reason}. Use another backend for this folder.")
