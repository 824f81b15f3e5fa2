"""Builds the neutral graph from a cleaned one, and remembers which node became what."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from castplan.contracts import regions
from castplan.contracts.operators import planning_contract
from castplan.core.graph import Contract, Graph, Op, Operand, OpKey, Origin, Trait, Value, plain_name
from castplan.core.rules import Kind
from castplan.fx import nodes
from castplan.fx._compat import schema_of, symbols_in
from castplan.fx.clean import Cleaned
from castplan.fx.nodes import arguments_of, example_of, is_fp32, name_of, nodes_in
from castplan.ops.aten import classified, is_custom, kind_of

_SHAPE_QUERIES = ("aten::sym_size", "aten::sym_numel", "aten::sym_stride", "aten::sym_storage_offset")
_INDEX_ARGUMENTS = ("index", "indices", "offsets", "offs", "repeats", "batch_sizes")
_SYMBOLIC = (torch.SymInt, torch.SymFloat)


@dataclass
class Index:
    values: dict[fx.Node, int] = field(default_factory=dict)
    ops: dict[fx.Node, int] = field(default_factory=dict)
    # For cond and while_loop: the op that stands for each FP32 result, by position.
    joins: dict[fx.Node, dict[int, int]] = field(default_factory=dict)


def describe(
    cleaned: Cleaned, input_names: Sequence[str], classes: Mapping[str, tuple[str, ...]]
) -> tuple[Graph, Index]:
    builder = _Builder(cleaned)
    for node, weight in cleaned.weights.items():
        builder.add_root(node, weight.names[0], Origin.WEIGHT)
    for node, name in zip(cleaned.inputs, input_names, strict=True):
        builder.add_root(node, name, Origin.INPUT)
    outputs = tuple(value for value in builder.walk(cleaned.graph) if value is not None)
    seen = {path: (cls,) for path, cls in builder.running.items()}
    owners = {owner: () for weight in cleaned.weights.values() for name in weight.names for owner in _owners(name)}
    return Graph(tuple(builder.values), tuple(builder.ops), outputs, {**owners, **seen, **classes}), builder.index


def walk_all(graph: fx.Graph) -> Iterator[fx.Node]:
    for node in graph.nodes:
        yield node
        if subgraph := nodes.subgraph_of(node):
            yield from walk_all(subgraph)


class _Builder:
    def __init__(self, cleaned: Cleaned) -> None:
        self.values: list[Value] = []
        self.ops: list[Op] = []
        self.index = Index()
        self.running = {path: cls for node in walk_all(cleaned.graph) for path, cls in nodes.module_stack(node).items()}
        self._weight_names = {weight.names[0]: weight.names for weight in cleaned.weights.values()}
        self._computed_from_fp32: set[int] = set()  # What a contract's body computes from its FP32 arguments.
        self._ordinals: Counter[tuple[str, str]] = Counter()

    def add_root(self, node: fx.Node, name: str, origin: Origin = Origin.COMPUTED) -> None:
        if is_fp32(node):
            self.index.values[node] = self._new_value(name, origin, None, node.meta.get(nodes.ASKED_FP32, False))

    def walk(self, graph: fx.Graph) -> list[int | None]:
        """Describe the nodes, and return the value of each output that is an FP32 tensor."""
        for node in graph.nodes:
            if node in self.index.values or node.op in ("placeholder", "output"):
                continue
            if node.op == "get_attr":
                self.add_root(node, node.name)
            elif name_of(node) == nodes.COND:
                self._cond(node)
            elif name_of(node) == nodes.WHILE_LOOP:
                self._while_loop(node)
            elif _is_view(node):
                self._views(node, self.index.values[nodes.first_input(node)])
            elif name_of(node) and name_of(node) not in _SHAPE_QUERIES:
                self._op(node)
        outputs = graph.output_node().args[0]
        return [self._value_of(output) for output in (outputs if isinstance(outputs, tuple | list) else [outputs])]

    def _value_of(self, argument: Any) -> int | None:
        return self.index.values.get(argument) if isinstance(argument, fx.Node) else None

    def _new_value(self, name: str, origin: Origin, root: int | None, asked_fp32: bool = False) -> int:
        self.values.append(Value(name, origin, len(self.values) if root is None else root, asked_fp32))
        return len(self.values) - 1

    def _views(self, node: fx.Node, base: int) -> None:
        asked = self.values[base].asked_fp32 or node.meta.get(nodes.ASKED_FP32, False)
        for result in filter(is_fp32, _results(node)):
            self.index.values[result] = self._new_value(result.name, Origin.COMPUTED, self.values[base].root, asked)

    def _op(self, node: fx.Node) -> None:
        is_fill = kind_of(name_of(node)) is Kind.FILL  # A fill takes only a shape from its tensor argument.
        operands = [
            Operand(self.index.values[source], argument)
            for argument, given in arguments_of(node).items()
            for source in nodes_in(given)
            if source in self.index.values and not is_fill
        ]
        makes_fp32 = any(tensor.dtype == torch.float32 for tensor in nodes.tensors_of(node))
        if not operands and not makes_fp32:
            return

        written = [self.index.values[target] for target in nodes.written_by(node) if target in self.index.values]
        if written and schema_of(node):
            aliased = any(result.alias_info is not None for result in schema_of(node).returns)
            if aliased:
                self._views(node, written[0])
        for result in _results(node):
            if result not in self.index.values:
                self.add_root(result, result.name)
        results = [self.index.values[result] for result in _results(node) if is_fp32(result)]
        if nodes.shares_memory(node) and not schema_of(node).is_mutable:
            # It views FP32 memory as another type, or the reverse. Neither side may be swapped for a cast copy.
            written = [operand.value for operand in operands] + results
        self.index.ops[node] = self._add_op(node, operands, results, written, _traits(node, is_fill))

    def _add_op(
        self, node: fx.Node, operands: list[Operand], results: list[int], written: list[int], traits: Trait
    ) -> int:
        stack = list(nodes.module_stack(node))
        # Inside cond and while_loop, and for a layer used functionally, only the weights tell the module.
        roots = (self.values[self.values[operand.value].root] for operand in operands)
        weights = [name for root in roots if root.origin is Origin.WEIGHT for name in self._weight_names[root.name]]
        owners = [owner for name in weights if (owner := name.rpartition(".")[0]) not in self.running or not stack]
        module = stack[-1] if stack else next(iter(owners), "")
        modules = frozenset(prefix for path in (module, *stack, *owners) for prefix in _owners(f"{path}."))

        key = OpKey(module, name_of(node), self._ordinals[module, name_of(node)])
        self._ordinals[module, key.name] += 1
        writes = tuple(sorted({self.values[value].root for value in written}))
        contract = self._contract(node, operands, results)
        if node.meta.get(nodes.AUTOCAST_OFF):
            traits |= Trait.AUTOCAST_OFF
        source, pin = nodes.source_of(node), nodes.marks_of(node).get(regions.PINNED)
        op = Op(key, tuple(operands), tuple(results), source, modules, writes, _constants(node), traits, contract, pin)
        self.ops.append(classified(op))
        return len(self.ops) - 1

    def _contract(self, node: fx.Node, operands: list[Operand], results: list[int]) -> Contract | None:
        marks = nodes.marks_of(node)
        if regions.FP32_ONLY in marks:
            return Contract(f"the contract of {marks[regions.FP32_ONLY]}", accepts_low=False)
        if regions.CUSTOM_FWD in marks:
            return Contract(f"custom_fwd on {marks[regions.CUSTOM_FWD]}", accepts_low=False)
        if (own := planning_contract(name_of(node))) or regions.ACCEPTS_LOW not in marks:
            return own

        owner = f"the contract of {marks[regions.ACCEPTS_LOW]}"
        fp32_arguments = frozenset(
            argument
            for value, argument, _ in operands
            if self.values[value].asked_fp32 or self.values[value].root in self._computed_from_fp32
        )
        if is_custom(name_of(node)):
            return Contract(owner, True, fp32_arguments)
        if not fp32_arguments:
            return None
        self._computed_from_fp32.update(results)  # Type promotion makes these FP32 too.
        return Contract(owner, accepts_low=False)

    def _enter(self, subgraph: Any, values: Sequence[int | None]) -> list[int | None]:
        """Inside a branch or a loop, an operand is the same value that it is outside."""
        graph = subgraph.meta[nodes.ATTRIBUTE]
        for placeholder, value in zip(graph.find_nodes(op="placeholder"), values, strict=True):
            if value is not None:
                self.index.values[placeholder] = value
        return self.walk(graph)

    def _cond(self, node: fx.Node) -> None:
        _, on_true, on_false, operands = _args(node)
        outer = [self._value_of(operand) for operand in operands]
        sides = [self._enter(on_true, outer), self._enter(on_false, outer)]
        self._join(node, sides, self._joined_values(node, sides[0]))

    def _while_loop(self, node: fx.Node) -> None:
        condition, body, carried, constant = _args(node)
        initial = [self._value_of(operand) for operand in carried]
        joined = self._joined_values(node, initial)
        inner = joined + [self._value_of(operand) for operand in constant]
        self._enter(condition, inner)
        self._join(node, [initial, self._enter(body, inner)], joined)

    def _joined_values(self, node: fx.Node, side: list[int | None]) -> list[int | None]:
        return [None if value is None else self._new_value(node.name, Origin.COMPUTED, None) for value in side]

    def _join(self, node: fx.Node, sides: list[list[int | None]], joined: list[int | None]) -> None:
        self.index.joins[node] = {}
        for position, result in enumerate(joined):
            if result is not None:
                operands = [Operand(value, "side") for side in sides if (value := side[position]) is not None]
                self.index.joins[node][position] = self._add_op(node, operands, [result], [], Trait.NONE)
        for item in node.users:
            if (result := joined[_args(item)[1]]) is not None:
                self.index.values[item] = result


def _args(node: fx.Node) -> Any:
    return node.args


def _owners(name: str) -> list[str]:
    """`a.b.weight` belongs to the model, to `a` and to `a.b`."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts))]


def _results(node: fx.Node) -> list[fx.Node]:
    """The nodes that hold this node's results: itself, or its getitems."""
    if isinstance(example_of(node), tuple | list):
        return [user for user in node.users if nodes.is_item(user)]
    return [node]


def _is_view(node: fx.Node) -> bool:
    if nodes.is_item(node) or not nodes.shares_memory(node) or schema_of(node).is_mutable:
        return False
    return is_fp32(nodes.first_input(node)) and all(t.dtype == torch.float32 for t in nodes.tensors_of(node))


def _numeric_arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments that take part in the arithmetic, as opposed to dimensions, sizes and indices."""
    schema, given = schema_of(node), arguments_of(node)
    return {
        argument.name: given[argument.name]
        for argument in (schema.arguments if schema else ())
        if argument.name in given
        and argument.name not in _INDEX_ARGUMENTS
        and (argument.name == "value" or any(kind in str(argument.type) for kind in ("Tensor", "number")))
    }


def _constants(node: fx.Node) -> tuple[float, ...]:
    numbers = _numeric_arguments(node).values()
    return tuple(float(number) for number in numbers if type(number) in (int, float))


def _traits(node: fx.Node, is_fill: bool) -> Trait:
    numeric = {name: given for name, given in _numeric_arguments(node).items() if not (is_fill and name == "self")}
    inputs = [example_of(source) for source in nodes_in(list(numeric.values()))]
    outputs = [example_of(result) for result in _results(node)]
    given, name = arguments_of(node), plain_name(name_of(node))

    traits = Trait.NONE
    if any(map(_is_other_precision, inputs + outputs)):
        traits |= Trait.OTHER_PRECISION
    has_integers = any(_is_discrete(operand) and operand.dtype != torch.bool for operand in inputs)
    if has_integers or any(isinstance(operand, _SYMBOLIC) for operand in inputs):
        traits |= Trait.PROMOTES_INTEGERS
    if any(map(_is_discrete, outputs)) or given.get("rounding_mode"):
        traits |= Trait.DISCRETE
    if given.get("accumulate") or given.get("reduce") or (name == "batch_norm" and given["training"]):
        traits |= Trait.REDUCES
    if _sums_free_length(node, name):
        traits |= Trait.SUMS_FREE_LENGTH
    return traits


def _sums_free_length(node: fx.Node, name: str) -> bool:
    def free(*shapes: Any) -> set[Any]:
        return {symbol for shape in shapes for size in shape for symbol in symbols_in(size)}

    operands = map(example_of, nodes_in(node.args))
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor) and operand.dim()]
    if not tensors:
        return False
    if name in ("mm", "bmm", "matmul", "baddbmm", "addmm"):
        # Against a weight the size is fixed, even where tracing has not yet replaced its symbol.
        return bool(free(tensors[-2].shape[-1:]) and free(tensors[-1].shape[-2:][:1]))
    if name == "cumsum":
        return bool(free([tensors[0].shape[arguments_of(node)["dim"]]]))
    is_sum = name in ("sum", "nansum", "einsum", "tensordot")
    return is_sum and bool(free(*(tensor.shape for tensor in tensors)) - free(example_of(node).shape))


def _is_discrete(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and not (example.is_floating_point() or example.is_complex())


def _is_other_precision(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and not _is_discrete(example) and example.dtype != torch.float32
