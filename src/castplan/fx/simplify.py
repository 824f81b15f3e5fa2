"""Removes repeated work and cast pairs from a rewritten graph. Every result stays the same."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from castplan.fx import nodes
from castplan.fx._compat import schema_of
from castplan.ops.casting import LOW

_CAST = torch.ops.aten.to.dtype


def simplify(graph: fx.Graph) -> None:
    private = untouchable(graph)
    first: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if not is_pure(node) or any(nodes.base_of(tensor) in private for tensor in (node, *node.all_input_nodes)):
            continue
        if is_cast(node) and _widens(inner := nodes.first_input(node), private):
            node.update_arg(0, inner.args[0])
        twin = first.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
        if twin is not node:
            node.replace_all_uses_with(twin)
            graph.erase_node(node)


def untouchable(graph: fx.Graph) -> set[fx.Node]:
    """Tensors that are written in place, by the graph or later by its caller, so each must stay one of its own."""
    written = (target for node in graph.nodes for target in nodes.written_by(node))
    bases = {nodes.base_of(node) for node in (*written, *graph.output_node().all_input_nodes)}
    return bases | nodes.written_elsewhere(graph)


def is_pure(node: fx.Node) -> bool:
    """True if its result depends on its arguments alone, and it does nothing else."""
    if nodes.is_item(node):
        return True
    name = nodes.name_of(node)
    if not name.startswith("aten::") or "empty" in name:
        return False
    return bool(schema_of(node).returns) and not schema_of(node).is_mutable and not is_random(node)


def is_random(node: fx.Node) -> bool:
    target: Any = node.target
    # Attention has this tag for its dropout, which is off.
    return torch.Tag.nondeterministic_seeded in target.tags and "attention" not in target.name()


def is_cast(node: fx.Node) -> bool:
    return node.target is _CAST and len(node.args) == 2 and not node.kwargs


def _widens(cast: fx.Node, private: set[fx.Node]) -> bool:
    """True of a cast to FP32 that a further cast to a low dtype makes pointless."""
    if not is_cast(cast) or nodes.base_of(nodes.first_input(cast)) in private:
        return False
    readers_narrow = all(is_cast(user) and user.args[1] in LOW for user in cast.users)
    return cast.args[1] == torch.float32 and readers_narrow
