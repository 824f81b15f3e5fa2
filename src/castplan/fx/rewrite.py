"""Places a plan's edits in the graph, as ordinary casts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from castplan.core.edits import Edits, Read, keeps_own_weights
from castplan.core.graph import Graph, Origin
from castplan.core.precisions import FP32, LOW_FORMATS, WIDENING
from castplan.core.rules import Kind
from castplan.fx import batch_norm, nodes
from castplan.fx._compat import schema_of
from castplan.fx.clean import Cleaned, remove_dead_code
from castplan.fx.describe import Index
from castplan.fx.integers import IntegerLayers
from castplan.fx.simplify import simplify
from castplan.ops.casting import cast, read_as, scaled_back
from castplan.weights.store import Weight

aten = torch.ops.aten


@dataclass(frozen=True)
class Rewritten:
    """The graph takes the weights, then the inputs."""

    graph: fx.Graph
    weights: dict[fx.Node, tuple[Weight, torch.dtype]]
    input_dtypes: list[torch.dtype | None]  # Each is None unless the original's input is an FP32 tensor.


class Rewriter:
    def __init__(
        self, cleaned: Cleaned, graph: Graph, index: Index, foldable: Sequence[batch_norm.Foldable], edits: Edits
    ) -> None:
        self.cleaned, self.graph, self.index, self.plan, self.reads = cleaned, graph, index, edits.plan, edits.reads
        self.homes, self.results, self._edits = dict(edits.homes), edits.results, edits
        self.folds = {fold.layer: fold for fold in foldable if self._may_fold(fold)}
        self.folded_away = {node for fold in self.folds.values() for node in (fold.norm, fold.result)}
        for fold in self.folds.values():
            self.homes |= {index.values[parameter]: FP32 for parameter in fold.parameters}

    def rewrite(self) -> Rewritten:
        block = _Block(self)
        self.integers = IntegerLayers(self.cleaned, self.graph, self.index, self._edits, block.target)
        weights = {block.add_placeholder(node): node for node in self.cleaned.weights}
        for node in self.cleaned.inputs:
            block.add_placeholder(node)

        outputs: Any = self.cleaned.graph.output_node().args[0]
        dtypes = dict.fromkeys(range(len(outputs)), FP32) if self.plan.policy.io == "keep" else {}
        values = (self.index.values.get(output, -1) if isinstance(output, fx.Node) else -1 for output in outputs)
        dtypes |= {position: self.results[value] for position, value in enumerate(values) if value in self.results}
        block.copy(self.cleaned.graph, dtypes)
        remaining = {node: weights[node] for node in block.target.find_nodes(op="placeholder") if node in weights}
        encoded = self.integers.weights
        stored = {node: (encoded[node], encoded[node].tensor.dtype) for node in block.target.nodes if node in encoded}
        for new, old in remaining.items():
            stored[new] = self.cleaned.weights[old], self._dtype(old) or nodes.example_of(old).dtype
        return Rewritten(block.target, stored, [self._dtype(node) for node in self.cleaned.inputs])

    def home(self, node: fx.Node) -> str | None:
        """The dtype in which this node's tensor is kept, if it was FP32."""
        value = self.index.values.get(node)
        return None if value is None else self.homes[self.graph.values[value].root]

    def may_differ_from_home(self, node: fx.Node) -> bool:
        """A contract says what a low kernel takes, not what it gives. A result that stays FP32 is not rounded."""
        root = self.graph.values[self.index.values[node]].root
        producer = self.graph.producers.get(root)
        return (
            producer is not None and self.graph.ops[producer].contract is not None and self.plan.ops[producer].lowered
        )

    def is_written(self, node: fx.Node) -> bool:
        return self.graph.values[self.index.values[node]].root in self.graph.writers

    def _dtype(self, node: fx.Node) -> torch.dtype | None:
        home = self.home(node)
        return getattr(torch, home) if home else None

    def _may_fold(self, fold: batch_norm.Foldable) -> bool:
        layer, norm = (self.plan.ops[self.index.ops[node]] for node in (fold.layer, fold.norm))
        if layer.dtype != norm.dtype or layer.rescaled or keeps_own_weights(layer):
            return False
        if layer.precision.weights == FP32:  # Only a gain in speed justifies changing an FP32 layer.
            return self.plan.policy.goal.is_timed and math.isfinite(fold.peak)
        return fold.peak <= LOW_FORMATS[layer.precision.weights].largest


class _Block:
    """One graph under construction: the top level, a branch, or a loop's condition or body."""

    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter = rewriter
        self.target = fx.Graph()
        self._copies: dict[fx.Node, fx.Node] = {}
        self._casts: dict[tuple[fx.Node, Read], fx.Node] = {}

    def add_placeholder(self, node: fx.Node) -> fx.Node:
        self._copies[node] = self.target.placeholder(node.name)
        self._copies[node].meta[nodes.CHANGES] = node.meta.get(nodes.CHANGES)
        return self._copies[node]

    def copy(self, source: fx.Graph, output_dtypes: Mapping[int, str]) -> None:
        for node in source.nodes:
            if node.op == "output":
                self.target.output(self._read_all(node.args[0], output_dtypes))
            elif node.op == "get_attr":
                self._copies[node] = self._attribute(node.meta[nodes.ATTRIBUTE])
            elif node.op == "call_function":
                self._copies[node] = self._settled(node, self._call(node))
                is_as_it_was = node not in self.rewriter.integers.shaping_norms
                if node in self.rewriter.index.ops and node in self.rewriter.index.values and is_as_it_was:
                    self._copies[node].meta[nodes.VALUE] = self.rewriter.index.values[node]
        simplify(self.target)
        remove_dead_code(self.target)

    def _attribute(self, value: Any) -> fx.Node:
        node = self.target.create_node("get_attr", "attribute")
        node.target = node.name
        node.meta[nodes.ATTRIBUTE] = value
        return node

    def _call(self, node: fx.Node) -> fx.Node:
        index = self.rewriter.index
        if node.target is aten.alias.default or node in self.rewriter.folded_away:
            return self._copies[nodes.first_input(node)]
        if node in index.joins:
            copied = self._control_flow(node)
        elif node in index.ops:
            copied = self._op(node, index.ops[node])
        else:
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._copies.__getitem__)
            copied = self._emit(node.target, *args, **kwargs)
        copied.meta.setdefault("stack_trace", node.meta.get("stack_trace"))
        if node in index.joins or (node in index.ops and self.rewriter.graph.ops[index.ops[node]].writes):
            # A cast made before a write would hide the write from later readers.
            self._casts = {key: cast for key, cast in self._casts.items() if not self.rewriter.is_written(key[0])}
        return copied

    def _op(self, node: fx.Node, number: int) -> fx.Node:
        op, decision = self.rewriter.graph.ops[number], self.rewriter.plan.ops[number]
        reads = {operand[:2]: read for operand, read in zip(op.operands, self.rewriter.reads[number], strict=True)}

        def read(source: fx.Node, argument: str) -> fx.Node:
            value = self.rewriter.index.values.get(source, -1)
            if (value, argument) not in reads:
                return self._copies[source]
            if keeps_own_weights(decision) and self.rewriter.graph.origin(value) is Origin.WEIGHT:
                return self._copies[source]  # The kernel that will take this node's place brings its own.
            return self._read(source, reads[value, argument])

        if decision.scheme:
            copied = self.rewriter.integers.emit(node, number, partial(self._read, read=Read(FP32)))
        elif fold := self.rewriter.folds.get(node):
            folded = batch_norm.folded(fold.layer, fold.norm, self._copies.__getitem__, self._emit)
            parameters = [
                parameter if decision.dtype == FP32 else cast(self._emit, parameter, decision.dtype)
                for parameter in folded
            ]
            if decision.kernel in WIDENING:
                parameters[0] = self._widened(cast(self._emit, parameters[0], decision.precision.weights))
            arguments = (read(nodes.first_input(node), "input"), *parameters, *node.args[3:])
            copied = self._emit(node.target, *arguments, **{k: v for k, v in node.kwargs.items() if k != "bias"})
        else:
            args, kwargs = nodes.map_arguments(node, read)
            if node in self.rewriter.integers.shaping_norms:
                args = self.rewriter.integers.with_shaping(node, args)
            copied = self._emit(node.target, *args, **kwargs)
            if (op.results and op.kind is Kind.FILL) or nodes.arguments_of(node).get("dtype") == torch.float32:
                _set_dtype(copied, getattr(torch, decision.dtype))
        copied.meta |= {nodes.OP: number, "stack_trace": node.meta.get("stack_trace")}
        return scaled_back(self._emit, copied, decision.scales) if decision.rescaled else copied

    def _control_flow(self, node: fx.Node) -> fx.Node:
        dtypes = {
            position: self.rewriter.plan.ops[op].dtype for position, op in self.rewriter.index.joins[node].items()
        }
        args: Any = node.args
        if nodes.name_of(node) == nodes.COND:
            predicate, on_true, on_false, operands = args
            branches = self._subgraph(on_true, dtypes), self._subgraph(on_false, dtypes)
            args = (self._read_all(predicate, {}), *branches, self._read_all(operands, {}))
        else:
            condition, body, carried, constant = args
            graphs = self._subgraph(condition, {}), self._subgraph(body, dtypes)
            args = (*graphs, self._read_all(carried, dtypes), self._read_all(constant, {}))
        return self._emit(node.target, *args, **node.kwargs)

    def _subgraph(self, attribute: fx.Node, output_dtypes: Mapping[int, str]) -> fx.Node:
        block, source = _Block(self.rewriter), attribute.meta[nodes.ATTRIBUTE]
        for node in source.find_nodes(op="placeholder"):
            block.add_placeholder(node)
        block.copy(source, output_dtypes)
        return self._attribute(block.target)

    def _settled(self, node: fx.Node, copied: fx.Node) -> fx.Node:
        """A tensor that will be written in place takes its writers' dtype as soon as it is made."""
        producer = self.rewriter.graph.producers.get(self.rewriter.index.values.get(node, -1))
        home = self.rewriter.home(node)
        if producer is None or home is None:
            return copied
        is_unsure = self.rewriter.may_differ_from_home(node) and self.rewriter.is_written(node)
        if self.rewriter.plan.ops[producer].result_dtype == home and not is_unsure:
            return copied
        return cast(self._emit, copied, home)

    def _read_all(self, sources: Any, dtypes: Mapping[int, str]) -> Any:
        if not isinstance(sources, tuple | list):
            return fx.map_arg(sources, self._copies.__getitem__)
        return tuple(
            self._read(source, Read(dtypes[position]))
            if isinstance(source, fx.Node) and position in dtypes
            else fx.map_arg(source, self._copies.__getitem__)
            for position, source in enumerate(sources)
        )

    def _read(self, source: fx.Node, read: Read) -> fx.Node:
        if read.scale != 1:
            return read_as(self._emit, self._read(source, Read(FP32)), read)
        home = self.rewriter.home(source)
        if home is None or (home == read.dtype and not self.rewriter.may_differ_from_home(source)):
            return self._copies[source]
        if (
            read.dtype == FP32 != home
            and self.rewriter.graph.origin(self.rewriter.index.values[source]) is Origin.WEIGHT
        ):
            return self._widened(self._copies[source])
        if (source, read) not in self._casts:
            self._casts[source, read] = read_as(self._emit, self._copies[source], read)
        return self._casts[source, read]

    def _widened(self, weight: fx.Node) -> fx.Node:
        widened = cast(self._emit, weight, FP32)
        widened.meta[nodes.WIDENS] = True
        return widened

    def _emit(self, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        return self.target.call_function(target, args, kwargs)


def _set_dtype(node: fx.Node, dtype: torch.dtype) -> None:
    position = [argument.name for argument in schema_of(node).arguments].index("dtype")
    if position < len(node.args):
        node.update_arg(position, dtype)
    else:
        node.update_kwarg("dtype", dtype)
