"""Writes a plan into the graph as ordinary casts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from castplan.base.errors import CastplanError
from castplan.fx import batch_norm, nodes
from castplan.fx._compat import schema_of
from castplan.fx.clean import Cleaned, remove_dead_code
from castplan.fx.describe import Index
from castplan.fx.simplify import simplify
from castplan.kernels import packed
from castplan.planning.formats import FP32, LOW_FORMATS
from castplan.planning.graph import Graph, Operand
from castplan.planning.plan import PACKED, Plan
from castplan.planning.rules import FILL, Role, role_of, rule_named_by
from castplan.planning.scaling import scale_of
from castplan.planning.storage import reads_as, root_dtypes
from castplan.torchlib.weights import Weight

aten = torch.ops.aten


@dataclass(frozen=True)
class Rewritten:
    """The graph takes the weights, then the packings, then the inputs."""

    graph: fx.Graph
    weights: dict[fx.Node, tuple[Weight, torch.dtype]]
    packings: list[packed.Packing]
    input_dtypes: list[torch.dtype | None]  # None unless the input is an FP32 tensor in the original


class Rewriter:
    def __init__(
        self,
        cleaned: Cleaned,
        graph: Graph,
        index: Index,
        packable: Mapping[int, packed.Packable],
        foldable: Sequence[batch_norm.Foldable],
        plan: Plan,
    ) -> None:
        self.cleaned, self.graph, self.index, self.packable, self.plan = cleaned, graph, index, packable, plan
        for op, decision in zip(graph.ops, plan.ops, strict=True):
            if op.is_declared_fp32 and decision.lowered:
                raise CastplanError(
                    f"The plan lowers {op}, which a pin or a contract now holds in FP32. Convert without the plan."
                )
        self.homes = root_dtypes(graph, plan.ops, plan.policy.io)
        self.folds = {fold.layer: fold for fold in foldable if self._may_fold(fold)}
        self.folded_away = {node for fold in self.folds.values() for node in (fold.norm, fold.result)}
        for fold in self.folds.values():
            self.homes |= {index.values[parameter]: FP32 for parameter in fold.parameters}

    def rewrite(self) -> Rewritten:
        block = _Block(self)
        weights = {block.add_placeholder(node): node for node in self.cleaned.weights}
        for op, decision in enumerate(self.plan.ops):
            if decision.kernel == PACKED:
                block.add_packing(self._packing(op))
        for node in self.cleaned.inputs:
            block.add_placeholder(node)

        outputs: Any = self.cleaned.graph.output_node().args[0]
        as_fp32 = dict.fromkeys(range(len(outputs)), FP32) if self.plan.policy.io == "keep" else {}
        block.copy(self.cleaned.graph, as_fp32)
        remaining = {node: weights[node] for node in block.target.find_nodes(op="placeholder") if node in weights}
        return Rewritten(
            block.target,
            {
                new: (self.cleaned.weights[old], self._dtype(old) or nodes.example_of(old).dtype)
                for new, old in remaining.items()
            },
            list(block.packings),
            [self._dtype(node) for node in self.cleaned.inputs],
        )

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
        if layer.dtype != norm.dtype or layer.rescaled or layer.kernel == PACKED:
            return False
        if layer.dtype == FP32:  # a generic graph keeps FP32 layers as their author wrote them
            return self.plan.policy.target == "native" and math.isfinite(fold.peak)
        return fold.peak <= LOW_FORMATS[layer.dtype].largest

    def _packing(self, op: int) -> packed.Packing:
        if op not in self.packable:
            raise CastplanError(
                f"The plan gives {self.graph.ops[op]} packed weights, which need a linear layer on an x86 CPU. "
                'Convert without the plan on this device, or use target="generic".'
            )
        return self.packable[op].packing


class _Block:
    """One graph under construction: the top level, a branch, or a loop's condition or body."""

    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter = rewriter
        self.target = fx.Graph()
        self.packings: dict[packed.Packing, fx.Node] = {}
        self._copies: dict[fx.Node, fx.Node] = {}
        self._casts: dict[tuple[fx.Node, str, bool], fx.Node] = {}

    def add_placeholder(self, node: fx.Node) -> fx.Node:
        self._copies[node] = self.target.placeholder(node.name)
        return self._copies[node]

    def add_packing(self, packing: packed.Packing) -> None:
        if packing not in self.packings:
            self.packings[packing] = self.target.placeholder(f"packed_{len(self.packings)}")

    def copy(self, source: fx.Graph, output_dtypes: Mapping[int, str]) -> None:
        for node in source.nodes:
            if node.op == "output":
                self.target.output(self._read_all(node.args[0], output_dtypes))
            elif node.op == "get_attr":
                self._copies[node] = self._attribute(node.meta[nodes.ATTRIBUTE])
            elif node.op == "call_function":
                self._copies[node] = self._settled(node, self._call(node))
                if node in self.rewriter.index.ops and node in self.rewriter.index.values:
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
            copied = self._emit(node.target, *nodes.map_arguments(node, lambda source, _: self._copies[source]))
        copied.meta.setdefault("stack_trace", node.meta.get("stack_trace"))
        if node in index.joins or (node in index.ops and self.rewriter.graph.ops[index.ops[node]].writes):
            # A cast made before a write would hide the write from later readers.
            self._casts = {key: cast for key, cast in self._casts.items() if not self.rewriter.is_written(key[0])}
        return copied

    def _op(self, node: fx.Node, number: int) -> fx.Node:
        op, decision = self.rewriter.graph.ops[number], self.rewriter.plan.ops[number]
        dtype = getattr(torch, decision.dtype)

        def read(source: fx.Node, argument: str) -> fx.Node:
            operand = Operand(self.rewriter.index.values.get(source, -1), argument)
            if operand not in op.operands:
                return self._copies[source]
            if (scale := scale_of(op, operand, decision.scales)) != 1:
                return self._cast(self._emit(aten.mul.Tensor, (self._read(source, FP32), scale)), dtype)
            return self._read(source, reads_as(op, operand, decision), role_of(op, operand) is Role.MASK)

        if decision.kernel == PACKED:
            packable = self.rewriter.packable[number]
            copied = self._emit(packed.KERNEL, (self._read(packable.activation, FP32), self.packings[packable.packing]))
        elif fold := self.rewriter.folds.get(node):
            folded = batch_norm.folded(fold.layer, fold.norm, self._copies.__getitem__, self._emit)
            parameters = [each if dtype == torch.float32 else self._cast(each, dtype) for each in folded]
            arguments = (read(nodes.first_input(node), "input"), *parameters, *node.args[3:])
            copied = self._emit(node.target, arguments, {k: v for k, v in node.kwargs.items() if k != "bias"})
        else:
            copied = self._emit(node.target, *nodes.map_arguments(node, read))
            is_fill = op.results and rule_named_by(op.key.name) is FILL
            if is_fill or nodes.arguments_of(node).get("dtype") == torch.float32:
                _set_dtype(copied, dtype)
        copied.meta |= {nodes.OP: number, "stack_trace": node.meta.get("stack_trace")}
        if decision.rescaled:
            return self._emit(aten.mul.Tensor, (self._cast(copied, torch.float32), 1 / math.prod(decision.scales)))
        return copied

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
        return self._emit(node.target, args, dict(node.kwargs))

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
        return self._cast(copied, getattr(torch, home))

    def _read_all(self, sources: Any, dtypes: Mapping[int, str]) -> Any:
        if not isinstance(sources, tuple | list):
            return fx.map_arg(sources, self._copies.__getitem__)
        return tuple(
            self._read(source, dtypes.get(position)) if isinstance(source, fx.Node) else source
            for position, source in enumerate(sources)
        )

    def _read(self, source: fx.Node, dtype: str | None, saturate: bool = False) -> fx.Node:
        home = self.rewriter.home(source)
        if dtype is None or home is None or (home == dtype and not self.rewriter.may_differ_from_home(source)):
            return self._copies[source]
        key = source, dtype, saturate and dtype != FP32
        if key not in self._casts:
            cast = self._saturating_cast if key[2] else self._cast
            self._casts[key] = cast(self._copies[source], getattr(torch, dtype))
        return self._casts[key]

    def _cast(self, tensor: fx.Node, dtype: torch.dtype) -> fx.Node:
        return self._emit(aten.to.dtype, (tensor, dtype))

    def _saturating_cast(self, mask: fx.Node, dtype: torch.dtype) -> fx.Node:
        """A huge negative stays finite and -inf stays -inf: they differ on a row that is masked throughout."""
        finite = self._emit(aten.clamp_min.default, (mask, torch.finfo(dtype).min / 2))
        infinite = self._emit(aten.eq.Scalar, (mask, -math.inf))
        return self._emit(aten.masked_fill.Scalar, (self._cast(finite, dtype), infinite, -math.inf))

    def _emit(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> fx.Node:
        return self.target.call_function(target, args, kwargs)


def _set_dtype(node: fx.Node, dtype: torch.dtype) -> None:
    position = [argument.name for argument in schema_of(node).arguments].index("dtype")
    if position < len(node.args):
        node.update_arg(position, dtype)
    else:
        node.update_kwarg("dtype", dtype)
