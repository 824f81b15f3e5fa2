"""Places a plan's edits in a copy of a method's graph, as ordinary casts."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from castplan.base.errors import CastplanError
from castplan.capture.torchscript import _compat, ir
from castplan.capture.torchscript._compat import Block, Node, Value
from castplan.capture.torchscript.describe import CASTS, Index, Use, value_read
from castplan.capture.torchscript.storing import Storing
from castplan.core.edits import Edits, Read
from castplan.core.graph import Graph, Origin
from castplan.core.plan import Decision
from castplan.core.precisions import FP32, PLAIN
from castplan.core.rules import Kind, Role
from castplan.ops.aten import role_of
from castplan.ops.casting import EMULATED, Emit, levelled, read_as, scaled_back
from castplan.process._compat import operator_name

# For what is only known to be an FP32 tensor when the graph runs.
_CASTS = """
def item(x: Tensor, old: int, new: int) -> Tensor:
    return x.to(new) if x.dtype == old else x

def optional(x: Optional[Tensor], old: int, new: int) -> Optional[Tensor]:
    return x if x is None else item(x, old, new)

def each(xs: List[Tensor], old: int, new: int) -> List[Tensor]:
    return [item(x, old, new) for x in xs]

def masked_query(query: Tensor, x: Optional[Tensor]) -> Tensor:
    return query if x is None else ({query} if x.is_floating_point() else query)

def optional_mask(x: Optional[Tensor]) -> Optional[Tensor]:
    return x if x is None else ({mask} if x.is_floating_point() else x)
"""


@cache
def _casts(dtype: str) -> Any:
    def as_source(operator: Any, *arguments: Any) -> str:
        spelled = ('float("-inf")' if argument == -math.inf else str(argument) for argument in arguments)
        return f"torch.ops.{operator.overloadpacket}({', '.join(spelled)})"

    query, mask = levelled(as_source, "query", "x", dtype)
    return torch.jit.CompilationUnit(_CASTS.format(query=query, mask=mask))


class Rewriter:
    """Edits `target`, whose nodes and values `copies` gives for those of `source`, which was described."""

    def __init__(
        self,
        graph: Graph,
        index: Index,
        edits: Edits,
        storing: Storing,
        target: _compat.Graph,
        copies: Mapping[Any, Any],
        load: Callable[[str, torch.Tensor], Value],
        emulate: bool = False,
    ) -> None:
        self._graph, self._index, self._plan, self._storing = graph, index, edits.plan, storing
        self._reads = edits.reads
        self._target, self._copies, self._load, self._emulate = target, copies, load, emulate
        self._current: dict[Value, Value] = {}  # Where each value's readers must now look.
        self._after = ir.successors(target)
        self._returned: dict[Node, list[Use]] = {}
        for read in index.outputs if edits.plan.policy.io == "keep" else ():
            self._returned.setdefault(read.node, []).append(read)

    def rewrite(self, source: _compat.Graph) -> None:
        """Leaves dead code behind, so that the caller can still find every node."""
        for value in source.inputs():
            if self._plan.policy.io == "low" and value in self._index.values:
                copy = self._copies[value]
                self._redirect(value, self._cast(self._after[copy], copy, self._home(value)))
        self._block(source.block(), {}, self._target.return_node())

    def value_for(self, value: Value) -> Value:
        return self._current.get(value, self._copies[value])

    def _block(self, block: Block, casts: dict[Any, Value], end: Node) -> None:
        """`casts` are those that can be reused here."""
        for node in block.nodes():
            copy = self._copies[node]
            self._rewire(node, copy)
            if node.kind() == ir.CONSTANT and (stored := self._storing.stored_for(node.output())):
                self._redirect(node.output(), self._load(*stored))
            elif node.kind() in (ir.IF, ir.LOOP):
                self._control_flow(node, casts)
            elif node in self._index.identities or node in self._storing.folded_away:
                self._identity(node)
            elif node in self._index.ops:
                self._op(node, self._index.ops[node][0], casts)
            elif node.kind() == "prim::dtype" and self._home(node.input()) not in (None, FP32):
                self._redirect(node.output(), ir.insert_constant(self._target, copy, torch.float32))
            self._return(node, copy, casts)
            if ir.written_by(node) or node.kind() in (ir.IF, ir.LOOP, "prim::CallMethod", "prim::PythonOp"):
                self._forget_stale(casts)
        self._rewire(block.returnNode(), end)
        self._return(block.returnNode(), end, casts)

    def _rewire(self, node: Node, copy: Node) -> None:
        for position, value in enumerate(node.inputs()):
            if value in self._current:
                copy.replaceInput(position, self._current[value])

    def _return(self, node: Node, copy: Node, casts: dict[Any, Value]) -> None:
        for read in self._returned.get(node, ()):
            copy.replaceInput(read.position, self._read(copy, value_read(read), FP32, casts))

    def _forget_stale(self, casts: dict[Any, Value]) -> None:
        """A cast made before a write would hide the write from later readers."""
        for key in list(casts):
            root = self._graph.values[self._index.values[key[0]]].root
            if root in self._graph.writers or root in self._index.shared or self._graph.origin(root) is Origin.INPUT:
                del casts[key]

    def _identity(self, node: Node) -> None:
        given = ir.arguments_of(node)
        if node.kind() not in CASTS or "device" not in given:
            self._redirect(node.output(), self.value_for(node.inputsAt(0)))
        elif "dtype" in given:  # It may still have to move the tensor.
            is_optional = "Optional" in _argument_type(node, "dtype")
            self._set(node, "dtype", None if is_optional else _dtype(self._home(node.output())))

    def _control_flow(self, node: Node, casts: dict[Any, Value]) -> None:
        copy = self._copies[node]
        if node.kind() == ir.LOOP:
            self._forget_stale(casts)  # A later trip sees the writes of an earlier one.
        places = {node: (copy, casts)}
        for block, copied in zip(node.blocks(), copy.blocks(), strict=True):
            places[block.returnNode()] = copied.returnNode(), dict(casts)
            self._block(block, places[block.returnNode()][1], copied.returnNode())
        for number in self._index.ops.get(node, ()):
            dtype = self._decision(number).dtype
            for read in self._index.reads[number]:
                place, reusable = places[read.node]
                place.replaceInput(read.position, self._read(place, value_read(read), dtype, reusable))
        self._settle(node, {value: self._copies[value] for value in node.outputs()})

    def _op(self, node: Node, number: int, casts: dict[Any, Value]) -> None:
        op, decision, copy = self._graph.ops[number], self._decision(number), self._copies[node]
        given, is_fill = ir.arguments_of(node), op.kind is Kind.FILL
        emulates = self._emulate and decision.dtype != FP32 and op.kind in EMULATED
        replacements = self._storing.replacements.get(node, {})
        lists: dict[int, list[Value]] = {}
        for read, how in zip(self._index.reads[number], self._reads[number], strict=True):
            if how.saturates:  # The mask comes after the query, which has been read by now.
                query, mask = levelled(
                    self._emitter(copy), copy.inputsAt(0), self.value_for(value_read(read)), how.dtype
                )
                copy.replaceInput(0, query)
                copy.replaceInput(read.position, self._cast(copy, mask, FP32) if emulates else mask)
            elif read.operand.argument not in replacements:
                value = self._operand(copy, value_read(read), how, casts)
                value = self._cast(copy, value, FP32) if emulates else value
                if read.item is None:
                    copy.replaceInput(read.position, value)
                else:
                    items = lists.setdefault(read.position, list(copy.inputsAt(read.position).node().inputs()))
                    items[read.item] = value
        for position, items in lists.items():
            copy.replaceInput(
                position, ir.insert_node(self._target, copy, ir.LIST, items, copy.inputsAt(position).type())
            )
        for name, stored in replacements.items():
            value = self._load(*stored)
            copy.replaceInput(list(given).index(name), self._cast(copy, value, FP32) if emulates else value)

        if decision.dtype != FP32 and not emulates:
            self._cast_containers(node, decision, skipped=set(lists))
        states_dtype = "dtype" in given and (is_fill or ir.constant_of(given["dtype"]) is not None)
        if op.results and states_dtype and number not in self._index.unproven and (is_fill or decision.lowered):
            self._set(node, "dtype", _dtype(decision.dtype))
        results = {value: self._copies[value] for value in node.outputs()}
        if op.contract and decision.lowered:  # A contract says what a low kernel takes, not what it gives.
            tracked = (value for value in results if value in self._index.values)
            results |= {value: self._cast(self._after[copy], results[value], decision.dtype) for value in tracked}
        for value, result in results.items() if emulates or decision.rescaled else ():
            after = self._after[copy]
            result = self._cast(after, result, decision.dtype) if emulates else result
            results[value] = scaled_back(self._emitter(after), result, decision.scales) if decision.rescaled else result
        self._settle(node, results)

    def _operand(self, copy: Node, value: Value, read: Read, casts: dict[Any, Value]) -> Value:
        if read.scale != 1 and self._storing.is_scaled(value):
            return self.value_for(value)
        if read.scale != 1:
            return read_as(self._emitter(copy), self._read(copy, value, FP32, casts), read)
        return self._read(copy, value, read.dtype, casts)

    def _cast_containers(self, node: Node, decision: Decision, skipped: set[int]) -> None:
        copy = self._copies[node]
        for position, (name, value) in enumerate(ir.arguments_of(node).items()):
            function = {"Optional[Tensor]": "optional", "List[Tensor]": "each"}.get(str(value.type()))
            if function is None or position in skipped or node.kind() == "aten::batch_norm":
                continue
            is_mask = role_of(node.kind(), name) is Role.MASK
            constants = () if is_mask else (torch.float32, _dtype(decision.dtype))
            graph = getattr(_casts(decision.dtype), "optional_mask" if is_mask else function).inlined_graph
            arguments = [
                copy.inputsAt(position),
                *(ir.insert_constant(self._target, copy, constant) for constant in constants),
            ]
            with self._target.insert_point_guard(copy):
                cast = self._target.insertGraph(graph, arguments)[0]
                if is_mask:
                    graph = _casts(decision.dtype).masked_query.inlined_graph
                    copy.replaceInput(0, self._target.insertGraph(graph, [copy.inputsAt(0), *arguments])[0])
            copy.replaceInput(position, cast)

    def _settle(self, node: Node, results: Mapping[Value, Value]) -> None:
        """A tensor that will be written in place takes its writers' dtype as soon as it is made."""
        for value, result in results.items():
            producer = self._graph.producers.get(self._index.values.get(value, -1))
            home = self._home(value)
            if producer is not None and home and self._plan.ops[producer].result_dtype != home:
                result = self._cast(self._after[self._copies[node]], result, home)
            if result != self._copies[value]:
                self._redirect(value, result)

    def _decision(self, number: int) -> Decision:
        decision = self._plan.ops[number]
        if decision.lowered and (number in self._index.unproven or decision.kernel not in PLAIN):
            why = (
                "no sample reached it, so its dtypes are unknown"
                if decision.kernel in PLAIN
                else "it has no such kernel"
            )
            raise CastplanError(
                f"TorchScript cannot lower {self._graph.ops[number]}: {why}. Add a sample that runs it, or leave it "
                "out of force_low and the plan."
            )
        return decision

    def _read(self, before: Node, value: Value, dtype: str, casts: dict[Any, Value]) -> Value:
        if self._home(value) in (None, dtype):
            return self.value_for(value)
        if (value, dtype) not in casts:
            casts[value, dtype] = self._cast(before, self.value_for(value), dtype)
        return casts[value, dtype]

    def _home(self, value: Value) -> Any:
        number = self._index.values.get(value)
        return None if number is None else self._storing.homes[self._graph.values[number].root]

    def _redirect(self, value: Value, replacement: Value) -> None:
        self._current[value] = replacement

    def _set(self, node: Node, argument: str, constant: Any) -> None:
        copy = self._copies[node]
        copy.replaceInput(list(ir.arguments_of(node)).index(argument), ir.insert_constant(self._target, copy, constant))

    def _cast(self, before: Node, value: Value, dtype: str) -> Value:
        return ir.insert(self._target, before, "aten::to", value, _dtype(dtype))

    def _emitter(self, before: Node) -> Emit:
        return lambda operator, *arguments: ir.insert(self._target, before, operator_name(operator) or "", *arguments)


def _dtype(name: str) -> torch.dtype:
    return getattr(torch, name)


def _argument_type(node: Node, name: str) -> str:
    return next(str(argument.type) for argument in _compat.schema_of(node).arguments if argument.name == name)
