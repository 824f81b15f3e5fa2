"""Builds the neutral graph from frozen methods, and remembers which node became what.

A tensor that no sample reached is taken for FP32. Its ops stay as they are, so nothing ever casts it.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from castplan.base.errors import CastplanError
from castplan.capture.torchscript import _compat, ir
from castplan.capture.torchscript._compat import Block, Node
from castplan.capture.torchscript._compat import Value as IrValue
from castplan.capture.torchscript.frozen import Frozen
from castplan.capture.torchscript.running import Seen
from castplan.contracts.operators import planning_contract
from castplan.core.graph import Graph, Op, Operand, OpKey, Origin, Trait, Value, plain_name
from castplan.core.rules import Kind
from castplan.core.selectors import names_op
from castplan.ops.aten import classified, kind_of
from castplan.weights.store import Weight

# These read no elements. The rewrite answers the one that asks for a dtype.
QUERIES = (
    *(f"aten::{name}" for name in "size dim numel len stride is_floating_point is_contiguous __is__ __isnot__".split()),
    *(f"prim::{name}" for name in "dtype device shape layout is_cuda is_cpu is_nested requires_grad".split()),
)
CASTS = ("aten::to", "aten::type_as")
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_INDEX_ARGUMENTS = ("index", "indices", "offsets", "repeats", "batch_sizes")
_BUILDERS = ("prim::TupleConstruct", "prim::DictConstruct", ir.LIST)


class Use(NamedTuple):
    """Where an operand comes in: input `position` of `node`, or item `item` of the list there."""

    node: Node
    position: int
    item: int | None
    operand: Operand


@dataclass
class Index:
    values: dict[IrValue, int] = field(default_factory=dict)
    weights: dict[int, Weight] = field(default_factory=dict)
    ops: dict[Node, list[int]] = field(default_factory=dict)  # A branch or a loop has one for each result.
    reads: list[list[Use]] = field(default_factory=list)  # For each op, one for each operand.
    outputs: list[Use] = field(default_factory=list)
    identities: set[Node] = field(default_factory=set)  # Casts and dropouts that hand back their input.
    shared: set[int] = field(default_factory=set)  # Roots that may have aliases which the graph does not show.
    unproven: set[int] = field(default_factory=set)  # Ops that touch a tensor whose dtype was never seen.


def describe(
    frozen: Frozen,
    methods: Sequence[str],
    seen: Seen,
    classes: Mapping[str, tuple[str, ...]],
    pins: Sequence[str],
    free_sums: Collection[Node],
) -> tuple[Graph, Index]:
    """`pins` are the module paths and op names that `keep_fp32` pinned on the Python model."""
    builder = _Builder(frozen, seen, free_sums)
    for method in methods:
        builder.add_method(frozen.graphs[method])
    outputs = tuple(read.operand.value for read in builder.index.outputs)
    running = {path: () for op in builder.ops for path in sorted(op.modules)}  # A frozen module has no children.

    def pin_of(op: Op) -> str | None:
        return next((pin for pin in pins if pin in op.modules or names_op(pin, op.key.name)), None)

    ops = (classified(replace(op, pin=pin_of(op))) for op in builder.ops)
    return Graph(tuple(builder.values), tuple(ops), outputs, {**running, **classes}), builder.index


class _Builder:
    def __init__(self, frozen: Frozen, seen: Seen, free_sums: Collection[Node]) -> None:
        self.values: list[Value] = []
        self.ops: list[Op] = []
        self.index = Index()
        self._weights, self._seen, self._free_sums = frozen.weights, seen, free_sums
        self._weight_roots: dict[Weight, int] = {}
        self._ordinals: Counter[tuple[str, str]] = Counter()
        self._autocast: list[bool] = []
        self._unset: set[IrValue] = set()
        self._opaque: dict[int, list[IrValue]] = {}
        self._returned: set[Node] = set()

    def add_method(self, graph: _compat.Graph) -> None:
        self._unset, self._opaque = ir.maybe_unset(graph), {}
        results = list(_results_of(graph.return_node()))
        self._returned = {node for node, _ in results}
        for value in filter(self._is_fp32, graph.inputs()):
            self._new(value, Origin.INPUT)
        self._walk(graph)
        self.index.outputs += [read for node, position in results for read in self._reads(node, position, "output")]
        self._tie_hidden_aliases(graph)

    def _walk(self, block: Block) -> None:
        for node in block.nodes():
            kind = node.kind()
            if kind == ir.CONSTANT:
                self._constant(node.output())
            elif kind in (ir.IF, ir.LOOP):
                self._control_flow(node)
            elif kind in ("prim::Enter", "prim::Exit"):
                self._region(node)
            elif kind in QUERIES or kind == "prim::Uninitialized" or node in self._returned or _is_argument_list(node):
                continue
            elif views := self._views_made_by(node):
                for view in views:
                    self._new(view, alias_of=node.inputsAt(0))
            elif not any(value in self.index.values for value in node.outputs()):
                self._op(node)

    def _is_fp32(self, value: IrValue) -> bool:
        return ir.is_tensor(value) and self._dtypes(value) <= {torch.float32}

    def _dtypes(self, value: IrValue) -> set[torch.dtype]:
        return {dtype for dtype, _ in self._seen.get(value, ())}

    def _new(self, value: IrValue, origin: Origin = Origin.COMPUTED, alias_of: IrValue = None, name: str = "") -> int:
        root = len(self.values) if alias_of is None else self._root(alias_of)
        self.values.append(Value(name or value.debugName().partition(".")[0], origin, root))
        self.index.values[value] = len(self.values) - 1
        return len(self.values) - 1

    def _root(self, value: IrValue) -> int:
        return self.values[self.index.values[value]].root

    def _constant(self, value: IrValue) -> None:
        weight = self._weights.get(value)
        if weight is not None and weight.tensor.dtype == torch.float32:
            if weight not in self._weight_roots:
                self._weight_roots[weight] = self._new(value, Origin.WEIGHT, name=weight.names[0])
            self.index.values[value] = self._weight_roots[weight]
            self.index.weights[self._weight_roots[weight]] = weight

    def _region(self, node: Node) -> None:
        manager = node.inputsAt(0)
        if "autocast" in str(manager.type()) and node.kind() == "prim::Exit":
            self._autocast.pop()
        elif "autocast" in str(manager.type()):
            setters = (use.user for use in manager.uses() if use.user.kind() == "prim::SetAttr")
            flags = [ir.constant_of(setter.inputsAt(1)) for setter in setters if setter.s("name") == "_enabled"]
            self._autocast.append(flags != [False])

    def _views_made_by(self, node: Node) -> list[IrValue]:
        if not node.inputsSize() or node.inputsAt(0) not in self.index.values or node.outputsSize() != 1:
            return []
        _refuse_training(node, node.output() in self._seen)
        given = {name: ir.constant_of(value) for name, value in ir.arguments_of(node).items()}
        is_plain_cast = node.kind() in CASTS and not given.get("copy") and given.get("memory_format") is None
        if is_plain_cast or (plain_name(node.kind()) in _DROPOUTS and given["train"] is False):
            if self._dtypes(node.output()) != {torch.float32} or self._dtypes(node.inputsAt(0)) != {torch.float32}:
                return []
            self.index.identities.add(node)
            return [node.output()]
        if not node.kind().startswith("aten::") or node.kind() in CASTS or "dtype" in given:
            return []
        if _compat.schema_of(node) is None or not ir.may_alias(node) or ir.written_by(node):
            return []
        users = [use.user for use in node.output().uses()]
        if ir.is_tensor(node.output()):
            views = [node.output()]
        else:
            views = [view for user in users for view in user.outputs()]
            views = views if all(user.kind() == "prim::ListUnpack" for user in users) else []
        is_unproven = node.output() not in self._seen and any(word in node.kind() for word in ("complex", "real"))
        return views if all(map(self._is_fp32, views)) and not is_unproven else []

    def _reads(self, node: Node, position: int, argument: str) -> list[Use]:
        value = node.inputsAt(position)
        items = enumerate(value.node().inputs()) if _is_argument_list(value.node()) else [(None, value)]
        return [
            Use(node, position, item, Operand(self.index.values[value], argument))
            for item, value in items
            if value in self.index.values
        ]

    def _op(self, node: Node) -> None:
        is_seen = all(value in self._seen for value in node.outputs() if ir.is_tensor(value))
        _refuse_training(node, is_seen)
        is_fill = kind_of(node.kind()) is Kind.FILL and self._dtypes(node.outputsAt(0)) == {torch.float32}
        arguments = {} if is_fill else ir.arguments_of(node)  # A fill takes only a shape from its tensor argument.
        reads = [read for position, name in enumerate(arguments) for read in self._reads(node, position, name)]
        made = list(filter(self._is_fp32, node.outputs()))
        if not reads and not made:
            return

        targets = [target for target in ir.written_by(node) if target in self.index.values]
        for value in made:
            self._new(value, alias_of=targets[0] if targets and ir.may_alias(node) and len(made) == 1 else None)
        number = self._add(node, reads, made, [self._root(target) for target in targets], self._traits(node, is_fill))
        is_known = node.kind().startswith("aten::") and not any(_is_container(value) for value in ir.written_by(node))
        if not is_known or (ir.may_alias(node) and not targets):
            self._opaque[number] = [*_tensors_read(reads), *made]

    def _control_flow(self, node: Node) -> None:
        joins = ir.joins_of(node)
        for _, (result, *inner) in joins:
            if all(map(self._is_fp32, (result, *inner))):
                number = self._new(result)
                self.index.values |= dict.fromkeys(inner, number)
        for block in node.blocks():
            self._walk(block)
        for sides, results in joins:
            reads = [read for end, position in sides for read in self._reads(end, position, "side")]
            made = [value for value in results if value in self.index.values]
            is_plain = made and len(reads) == len(sides) and results[0] not in self._unset
            if reads or made:
                number = self._add(node, reads, made[:1], [], Trait.NONE if is_plain else Trait.OTHER_PRECISION)
                self._opaque[number] = [*_tensors_read(reads), *made]

    def _add(self, node: Node, reads: list[Use], made: list[IrValue], writes: list[int], traits: Trait) -> int:
        module = ir.module_of(node)
        key = OpKey(module, node.kind(), self._ordinals[module, node.kind()])
        self._ordinals[module, key.name] += 1
        parts = module.split(".")
        numbers = (ir.constant_of(value) for value in _numeric_arguments(node))
        op = Op(
            key,
            tuple(read.operand for read in reads),
            tuple(self.index.values[value] for value in made),
            ir.source_of(node),
            frozenset(".".join(parts[:length]) for length in range(len(parts) + 1)),
            tuple(sorted(set(writes))),
            tuple(float(number) for number in numbers if _is_number(number)),
            traits | (Trait.AUTOCAST_OFF if self._autocast[-1:] == [False] else Trait.NONE),
            planning_contract(node.kind()),
        )
        if any(value not in self._seen for value in (*_tensors_read(reads), *made)):
            self.index.unproven.add(len(self.ops))
        self.index.ops.setdefault(node, []).append(len(self.ops))
        self.index.reads.append(reads)
        self.ops.append(op)
        return len(self.ops) - 1

    def _traits(self, node: Node, is_fill: bool) -> Trait:
        numeric = [value for value in _numeric_arguments(node) if not (is_fill and ir.is_tensor(value))]
        items = (value.node().inputs() if _is_argument_list(value.node()) else [value] for value in numeric)
        inputs = [value for group in items for value in group if not _is_number(ir.constant_of(value))]
        # A tensor with no dimensions, such as a traced Python float, does not promote the others.
        kinds = [(dtype, is_scalar) for value in inputs for dtype, is_scalar in self._seen.get(value, ())]
        outputs = [dtype for value in node.outputs() for dtype in self._dtypes(value)]
        given = {name: ir.constant_of(value) for name, value in ir.arguments_of(node).items()}

        traits = Trait.SUMS_FREE_LENGTH if node in self._free_sums else Trait.NONE
        floats = [dtype for dtype, is_scalar in kinds if not is_scalar] + outputs
        is_mixed = any(len(self._dtypes(value)) > 1 for value in (*inputs, *node.outputs()))
        if is_mixed or any(dtype != torch.float32 and not _is_discrete(dtype) for dtype in floats):
            traits |= Trait.OTHER_PRECISION
        has_integers = any(_is_discrete(dtype) and dtype != torch.bool for dtype, _ in kinds)
        if has_integers or any(value.type().kind() in ("IntType", "NumberType") for value in inputs):
            traits |= Trait.PROMOTES_INTEGERS
        gives_numbers = any(value.type().kind() in ("IntType", "BoolType") for value in node.outputs())
        if any(map(_is_discrete, outputs)) or gives_numbers or given.get("rounding_mode"):
            traits |= Trait.DISCRETE
        if given.get("accumulate") or given.get("reduce") or (node.kind() == "aten::batch_norm" and given["training"]):
            traits |= Trait.REDUCES
        return traits

    def _tie_hidden_aliases(self, graph: _compat.Graph) -> None:
        """A container, a branch or a custom operator may hand a tensor on. If it is written, none may get a copy."""
        self.index.shared |= {root for number in self._opaque for root in self.ops[number].results}
        written = {root for op in self.ops for root in op.writes}
        targets = [target for node in ir.nodes_of(graph) for target in ir.written_by(node) if ir.is_tensor(target)]
        hidden = [
            target for target in targets if target not in self.index.values or self._root(target) in self.index.shared
        ]
        aliases = graph.alias_db() if hidden else None
        for number, values in self._opaque.items():
            roots = {
                self._root(value)
                for value in values
                if self._root(value) in written
                or (aliases and any(aliases.may_contain_alias(value, t) for t in hidden))
            }
            writes = {*self.ops[number].writes, *roots.difference(self.index.weights)}
            self.ops[number] = replace(self.ops[number], writes=tuple(sorted(writes)))


def value_read(read: Use) -> IrValue:
    value = read.node.inputsAt(read.position)
    return value if read.item is None else value.node().inputsAt(read.item)


def _tensors_read(reads: Sequence[Use]) -> list[IrValue]:
    return [value_read(read) for read in reads]


def _results_of(node: Node) -> Iterator[tuple[Node, int]]:
    """Where the method's results go in, through containers that are built only to be returned."""
    for position, value in enumerate(node.inputs()):
        yield node, position
        if value.node().kind() in _BUILDERS and len(value.uses()) == 1:
            yield from _results_of(value.node())


def _is_argument_list(node: Node) -> bool:
    """True of a list that is built only to be read by ATen ops, as for `cat`. Each may get a list of its own."""

    def only_reads(user: Node) -> bool:
        is_plain = user.kind().startswith("aten::") and _compat.schema_of(user) and not ir.may_alias(user)
        return bool(is_plain) and node.output() not in ir.written_by(user)

    return node.kind() == ir.LIST and all(only_reads(use.user) for use in node.output().uses())


def _is_container(value: IrValue) -> bool:
    return not ir.is_tensor(value)


def _numeric_arguments(node: Node) -> list[IrValue]:
    """The arguments that take part in the arithmetic, as opposed to dimensions, sizes and indices."""
    schema = _compat.schema_of(node)
    return [
        value
        for argument, value in zip(schema.arguments if schema else (), node.inputs(), strict=False)
        if argument.name not in _INDEX_ARGUMENTS
        and (argument.name == "value" or any(kind in str(argument.type) for kind in ("Tensor", "number")))
    ]


def _is_number(constant: object) -> bool:
    if isinstance(constant, torch.Tensor):
        return constant.dim() == 0 and constant.dtype in (torch.float64, torch.int64)
    return type(constant) in (int, float)


def _is_discrete(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _refuse_training(node: Node, is_seen: bool) -> None:
    arguments = ir.arguments_of(node)
    given = {name: ir.constant_of(value) for name, value in arguments.items()}
    training = is_seen and any(given.get(flag) is True for flag in ("train", "training", "use_input_stats"))
    if (training and (given.get("p") or given.get("dropout"))) or (is_seen and given.get("dropout_p")):
        problem = "Dropout is active"
    elif training and "running_mean" in arguments and ir.is_tensor(arguments["running_mean"]):
        problem = "Batch norm updates its statistics"
    else:
        return
    raise CastplanError(
        f"{problem} in {ir.module_of(node) or 'the model'} ({ir.source_of(node)}), so no two runs agree. Call "
        "model.eval() before converting, or before tracing."
    )
