"""Makes an ONNX graph fail for sizes that it was not captured for. ONNX has no assertion, but a reshape can fail."""

import math
from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

import onnx_ir as ir
import sympy

from castplan.backends.writing import guards
from castplan.inputs.conditions import SIZE, Condition, axes_in, operation, parts_of
from castplan.inputs.interface import Interface
from castplan.inputs.sentences import sentence, sentences

EXPORTER_LIMITS = "castplan_exporter_limits"  # A key of the graph's `meta`, which is not saved.

_OPS = {"eq": "Equal", "lt": "Less"}  # Any other primitive's op is its name with a capital.
_KEEP_INTEGERS = "Add Sub Mult FloorDiv Mod USub min max abs Eq NotEq Lt LtE Gt GtE And Or Not IfExp".split()
_LARGEST_INTEGER = 2**31 - 1  # OpenVINO computes integers in 32 bits.
_MULTIPLIED = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.INT32, ir.DataType.INT64)
_USUAL_FREE_SIZE = 64  # It stands for any free size where the costs of copies are compared.
_CHEAP_TO_COPY = 1 << 16  # Tensors of up to this many elements all count as equally cheap.


class _Nodes:
    """Makes each node once. Its values get names that the exporter never gives, not even in a branch."""

    def __init__(self) -> None:
        self.tape = ir.tape.Tape()
        self._made: dict[Any, ir.Value] = {}

    def op(self, kind: str, *operands: ir.Value, name: str | None = None, **attributes: Any) -> ir.Value:
        key = kind, operands, repr(attributes)
        if key not in self._made:
            label = f"size_guard/{len(self._made)}"
            self._made[key] = self.tape.op(kind, operands, attributes, name=name or label)
            self._made[key].name = label
        return self._made[key]


def enforce_sizes(
    graph: ir.Graph, interface: Interface, assumed: Sequence[Condition], matched: Collection[int] = ()
) -> None:
    """`assumed` are the conditions that the exporter relied on, although the model does not.

    Fixed sizes are in the inputs' declared shapes, which runtimes check by themselves.
    """
    graph.meta[EXPORTER_LIMITS] = sentences(assumed, interface.names)
    wanted = [*guards.guards_of(interface), *(guards.Guard(part, sentence(part, interface.names)) for part in assumed)]
    inputs = dict(zip((i for i, slot in enumerate(interface.slots) if not slot.is_fixed), graph.inputs, strict=True))
    for value in graph.inputs:
        if value.shape is not None:  # The exporter may give a fixed size as a name, such as "8", which nothing checks.
            value.shape = ir.Shape([int(str(size)) if str(size).isdigit() else size for size in value.shape])
    declared = {
        operation("Eq", SIZE[index, axis], length)
        for index, value in inputs.items()
        for axis, length in enumerate(value.shape or ())
        if isinstance(length, int)
    }
    declared |= {
        guard.condition
        for guard in wanted
        if parts_of(guard.condition)[0] == "Eq" and any(index in matched for index, _ in axes_in(guard.condition))
    }
    nodes = _Nodes()
    ones = [_one_if(guard, inputs, nodes) for guard in wanted if guard.condition not in declared]
    if ones:
        _attach(graph, reduce(lambda a, b: nodes.op("Mul", a, b), ones), nodes)


def _one_if(guard: guards.Guard, inputs: dict[int, ir.Value], nodes: _Nodes) -> ir.Value:
    """The number 1, from a node that fails unless the condition holds. Runtimes print that node's name."""
    holds = guards.translate(guard.condition, _language(inputs, nodes, _is_in_integers(guard.condition, inputs)))
    one = nodes.op("Constant", value_ints=[1])
    # The length is unknown before the reshape and known after it, so no optimiser can take it for an identity.
    ones = nodes.op("Expand", one, nodes.op("Where", holds, one, nodes.op("Constant", value_ints=[2])))
    return nodes.op("Reshape", ones, one, name=guard.message)


def _is_in_integers(condition: Condition, inputs: dict[int, ir.Value]) -> bool:
    """Integers are better where they suffice, because a runtime may compute floats in half precision."""
    if isinstance(condition, sympy.Indexed):
        return condition.rank == 2 or inputs[int(condition.indices[0])].dtype == ir.DataType.INT64
    if condition.is_Function:
        return condition.name in _KEEP_INTEGERS and all(_is_in_integers(part, inputs) for part in condition.args)
    return bool(condition.is_Boolean or (condition.is_Integer and abs(condition) <= _LARGEST_INTEGER))


def _language(inputs: dict[int, ir.Value], nodes: _Nodes, in_integers: bool) -> guards.Language:
    op = nodes.op

    def size(index: int, axis: int | None = None) -> ir.Value:
        value = inputs[index] if axis is None else op("Shape", inputs[index], start=axis, end=axis + 1)
        return value if in_integers else op("Cast", value, to=ir.DataType.DOUBLE)

    def number(value: float) -> ir.Value:
        if in_integers:
            return op("Constant", value_ints=[int(value)])
        return op("Constant", value=ir.tensor([value], ir.DataType.DOUBLE, name=repr(value)))

    def apply(name: str, *operands: ir.Value) -> ir.Value:
        if in_integers and name == "floor":
            return operands[0]
        if in_integers and name == "div":  # Here every division is floored, but ONNX's rounds towards zero.
            dividend, divisor = operands
            # A branch that Python would have skipped may divide by zero, which would stop the runtime.
            divisor = op("Where", op("Equal", divisor, number(0)), number(1), divisor)
            return op("Div", op("Sub", dividend, op("Mod", dividend, divisor)), divisor)
        return op(_OPS.get(name, name.capitalize()), *operands)

    return guards.Language(size, number, apply)


def _attach(graph: ir.Graph, one: ir.Value, nodes: _Nodes) -> None:
    """Makes a result depend on the guards, so that no optimiser drops them.

    That copies a tensor, so a small one is chosen. An input is preferred, since the guards then fail before the model.
    """

    def readers(value: ir.Value) -> list[Any]:
        return [use for use in value.uses() if use.node.graph is not None and use.node.op_type != "Shape"]

    carrier = min([*filter(readers, graph.inputs), *graph.outputs], key=_cost_of_copy)
    uses = readers(carrier)
    if carrier.dtype in _MULTIPLIED:
        scalar = nodes.op("Squeeze", one, nodes.op("Constant", value_ints=[0]))
        guarded = nodes.op("Mul", carrier, nodes.op("Cast", scalar, to=carrier.dtype))
    else:
        guarded = nodes.op("Reshape", carrier, nodes.op("Mul", nodes.op("Shape", carrier), one), allowzero=1)
    guarded.type, guarded.shape = carrier.type, carrier.shape

    if carrier.is_graph_input() and uses:
        for reader, position in uses:
            reader.replace_input_with(position, guarded)
        graph.insert_before(graph[0], nodes.tape.nodes)
    else:
        graph.outputs[graph.outputs.index(carrier)] = guarded
        graph.extend(nodes.tape.nodes)


def _cost_of_copy(value: ir.Value) -> float:
    if value.shape is None:
        return math.inf
    return max(_CHEAP_TO_COPY, math.prod(size if isinstance(size, int) else _USUAL_FREE_SIZE for size in value.shape))
