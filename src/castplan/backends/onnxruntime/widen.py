"""Keeps the meaning of a low op that ONNX splits into parts: low operands and result, FP32 in between."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from castplan.core.graph import plain_name
from castplan.core.rules import Kind, Tier
from castplan.fx import nodes
from castplan.fx.portable import nodes_of
from castplan.ops.aten import kind_of
from castplan.ops.casting import LOW

aten = torch.ops.aten

# Each of these is one ONNX op, which computes in FP32 inside wherever that matters.
_WHOLE = "relu relu6 leaky_relu prelu hardtanh threshold sigmoid tanh erf gelu layer_norm".split()
_SPLIT = ("addcmul", "lerp", "embedding_bag", "bilinear")
_SPLIT_RULES = (Kind.ATTENTION, Kind.ACTIVATION, Kind.BATCH_NORM, Kind.FUSED_NORM)


def widen_split_ops(program: ExportedProgram, spared: Collection[str]) -> None:
    """`spared` names the ops of the outermost graph whose parts may all be low."""
    for node in nodes_of(program.graph_module):
        if node.graph is program.graph and node.name in spared:
            continue
        if _is_split(node) and any(_is_low(source) for source in node.all_input_nodes):
            _widen(node)
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            module.recompile()


def _is_split(node: fx.Node) -> bool:
    name = nodes.name_of(node)
    if not name.startswith("aten::") or plain_name(name) in _WHOLE:
        return False
    rule = kind_of(name)
    return rule in _SPLIT_RULES or rule.tier is Tier.SENSITIVE or plain_name(name) in _SPLIT


def _is_low(node: fx.Node) -> bool:
    return getattr(nodes.example_of(node), "dtype", None) in LOW


def _widen(node: fx.Node) -> None:
    graph, written = node.graph, nodes.written_by(node)

    def added(target: Any, args: tuple[Any, ...], like: fx.Node, dtype: torch.dtype) -> fx.Node:
        new = graph.call_function(target, args)
        new.meta = {**like.meta, "val": nodes.example_of(like).to(dtype)}
        return new

    with graph.inserting_before(node):
        for source in filter(_is_low, node.all_input_nodes):
            node.replace_input_with(source, added(aten.to.dtype, (source, torch.float32), source, torch.float32))
    for result in filter(_is_low, [node, *filter(nodes.is_item, node.users)]):
        dtype, readers = nodes.example_of(result).dtype, list(result.users)
        with graph.inserting_after(result):
            target, args = (aten.copy_.default, (written[0], result)) if written else (aten.to.dtype, (result, dtype))
            narrowed = added(target, args, result, dtype)
        for reader in readers:
            reader.replace_input_with(result, narrowed)
        # A program's signature knows its outputs by name.
        result.name, narrowed.name = narrowed.name, result.name
        result.meta["val"] = nodes.example_of(result).float()
