"""Runs an ONNX graph one node at a time, with every value rounded to its declared type.

Each node runs alone in ONNX Runtime, in FP32, so there is nothing for the runtime to optimise away.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import onnx_ir as ir

from ..base.errors import CastplanError, summary
from .kernels import Kernels
from .nodes import subgraphs_of

Scope = dict[ir.Value, Any]
# It is given a node that has run, with its inputs and its results. For a graph's own inputs, the node is None.
Watcher = Callable[[ir.Node | None, Sequence[Any], Mapping[ir.Value, Any]], None]


class NodeFailure(CastplanError):
    def __init__(self, node: ir.Node, cause: str) -> None:
        super().__init__(f"The ONNX node {described(node)} fails on these samples ({cause}).")
        self.node, self.cause = node, cause


def described(node: ir.Node) -> str:
    return f"{node.name or node.outputs[0].name} ({node.op_type})"


def array_of(tensor: ir.TensorProtocol) -> numpy.ndarray:
    if tensor.dtype == ir.DataType.STRING:  # ONNX Runtime takes text as objects.
        return numpy.char.decode(numpy.asarray(tensor.numpy(), bytes)).astype(object)
    return numpy.asarray(tensor.numpy())


class Interpreter:
    """The graph must be sorted, with its functions inlined."""

    def __init__(self, kernels: Kernels, watcher: Watcher | None = None) -> None:
        self._kernels, self._watcher = kernels, watcher

    def run(self, graph: ir.Graph, inputs: Mapping[ir.Value, Any], outer: Scope | None = None) -> list[Any]:
        scope = {**(outer or {}), **inputs}
        if self._watcher:
            self._watcher(None, (), inputs)
        # What a subgraph or the caller reads stays; the rest is freed after its last reader.
        reads = Counter(value for node in graph for value in node.inputs)
        for node in graph:
            given = [_read(value, scope) for value in node.inputs]
            results = dict(zip(node.outputs, self._node(node, given, scope), strict=False))
            scope |= results
            if self._watcher:
                self._watcher(node, given, results)
            for value in node.inputs:
                reads[value] -= 1
                if value is not None and not reads[value] and _is_read_only_in(graph, value):
                    scope.pop(value, None)
        return [_read(value, scope) for value in graph.outputs]

    def _node(self, node: ir.Node, inputs: list[Any], scope: Scope) -> Sequence[Any]:
        match node.op_type if node.domain == "" else "":
            case "If":
                branch = node.attributes["then_branch" if inputs[0].item() else "else_branch"]
                return self.run(branch.as_graph(), {}, scope)
            case "Loop":
                return self._loop(node.attributes["body"].as_graph(), inputs, scope)
            case "Scan":
                return self._scan(node, inputs, scope)
            case "SequenceMap":
                return self._map(node.attributes["body"].as_graph(), inputs, scope)
            case "Constant" if "value" in node.attributes:
                return [array_of(node.attributes["value"].as_tensor())]
            case "Identity":
                return inputs
            case "Optional" | "OptionalGetElement":  # An optional value is the value itself, or None.
                return inputs or [None]
            case "OptionalHasElement":
                return [numpy.array(bool(inputs) and inputs[0] is not None)]
            case "SequenceEmpty":
                return [[]]
            case "SequenceInsert" if not inputs[0]:  # An empty list does not tell its type.
                return [[inputs[1]]]
        if subgraphs_of(node):
            raise NodeFailure(
                node, "it has a graph of its own, and only If, Loop, Scan and SequenceMap can be followed"
            )
        try:
            return self._kernels.run(node, inputs)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise NodeFailure(node, summary(error)) from error

    def _call(self, body: ir.Graph, inputs: Sequence[Any], scope: Scope) -> list[Any]:
        return self.run(body, dict(zip(body.inputs, inputs, strict=True)), scope)

    def _loop(self, body: ir.Graph, inputs: list[Any], scope: Scope) -> list[Any]:
        most, condition, *carried = inputs
        going, trips = numpy.array(True) if condition is None else condition, list[Any]()
        while going.item() and (most is None or len(trips) < most.item()):
            going, *results = self._call(body, (numpy.array(len(trips)), going, *carried), scope)
            carried = results[: len(carried)]
            trips.append(results[len(carried) :])
        return [*carried, *_stacked(trips, body.outputs[1 + len(carried) :])]

    def _scan(self, node: ir.Node, inputs: list[Any], scope: Scope) -> list[Any]:
        options, body = node.attributes, node.attributes["body"].as_graph()
        kept = len(inputs) - options["num_scan_inputs"].as_int()
        carried, gathered = inputs[:kept], body.outputs[kept:]

        def ways(side: str, count: int) -> Any:
            axes, directions = (
                options.get_ints(f"scan_{side}_{option}") or [0] * count for option in ("axes", "directions")
            )
            return zip(axes, (-1 if is_reversed else 1 for is_reversed in directions), strict=True)

        scanned = zip(inputs[kept:], ways("input", len(inputs) - kept), strict=True)
        trips = []
        for items in zip(*(numpy.moveaxis(array, axis, 0)[::step] for array, (axis, step) in scanned), strict=True):
            results = self._call(body, (*carried, *(numpy.array(item) for item in items)), scope)
            carried = results[:kept]
            trips.append(results[kept:])
        stacked = zip(_stacked(trips, gathered), ways("output", len(gathered)), strict=True)
        return [*carried, *(numpy.moveaxis(array[::step], 0, axis).copy() for array, (axis, step) in stacked)]

    def _map(self, body: ir.Graph, inputs: list[Any], scope: Scope) -> list[Any]:
        rows = (
            [operand[n] if isinstance(operand, list) else operand for operand in inputs] for n in range(len(inputs[0]))
        )
        results = [self._call(body, row, scope) for row in rows]
        return [[result[position] for result in results] for position in range(len(body.outputs))]


def _read(value: ir.Value | None, scope: Scope) -> Any:
    if value is None:
        return None
    if value in scope:
        return scope[value]
    assert value.const_value is not None
    return array_of(value.const_value)


def _is_read_only_in(graph: ir.Graph, value: ir.Value) -> bool:
    return not value.is_graph_output() and all(use.node.graph is graph for use in value.uses())


def _stacked(trips: Sequence[Sequence[Any]], declared: Sequence[ir.Value]) -> list[numpy.ndarray]:
    def empty(value: ir.Value) -> numpy.ndarray:
        sizes = (size if isinstance(size, int) else 0 for size in value.shape or ())
        return numpy.empty((0, *sizes), (value.dtype or ir.DataType.FLOAT).numpy())

    return [numpy.stack([trip[n] for trip in trips]) if trips else empty(value) for n, value in enumerate(declared)]
