"""Turns GELU's tanh approximation, which many models spell out in eight ops, back into one."""

import math
from typing import Any

import torch
from torch import fx

from castplan.core.graph import plain_name
from castplan.fx import nodes

_X = "x"
_CUBIC = ("add", _X, ("mul", ("pow", _X, 3), 0.044715))
_GATE = ("add", ("tanh", ("mul", _CUBIC, math.sqrt(2 / math.pi))), 1)
_SPELLINGS = (("mul", ("mul", _X, 0.5), _GATE), ("mul", _X, ("mul", _GATE, 0.5)), ("mul", ("mul", _X, _GATE), 0.5))


def fuse_gelu(graph: fx.Graph) -> None:
    written = {nodes.base_of(target) for node in graph.nodes for target in nodes.written_by(node)}
    for node in list(graph.nodes):
        for spelling in _SPELLINGS:
            parts = _match(spelling, node)
            inputs = {part for pattern, part in parts or () if pattern is _X}
            inner = [part for pattern, part in parts or () if pattern is not _X and part is not node]
            if len(inputs) != 1 or any(len(part.users) > 1 or not _is_alike(part, node) for part in inner):
                continue
            if nodes.is_fp32(x := inputs.pop()) and nodes.base_of(x) not in written:
                node.target, node.args, node.kwargs = torch.ops.aten.gelu.default, (x,), {"approximate": "tanh"}
                for part in inner:
                    graph.erase_node(part)
                break


def _match(pattern: Any, value: Any) -> list[tuple[Any, fx.Node]] | None:
    """Each part of the pattern with its node, readers first."""
    if pattern is _X:
        return [(_X, value)] if isinstance(value, fx.Node) else None
    if not isinstance(pattern, tuple):
        return [] if type(value) in (int, float) and math.isclose(value, pattern, rel_tol=1e-7) else None
    name, *operands = pattern
    if not isinstance(value, fx.Node) or value.kwargs or nodes.written_by(value) or len(value.args) != len(operands):
        return None
    if plain_name(nodes.name_of(value)) != name:
        return None
    for arguments in (value.args, value.args[::-1]) if name in ("add", "mul") else (value.args,):
        matches = list(map(_match, operands, arguments))
        if None not in matches:
            return [(pattern, value), *(part for match in matches for part in match or ())]
    return None


def _is_alike(part: fx.Node, whole: fx.Node) -> bool:
    """A pin or a region may cover only some of the ops."""
    keys = ("nn_module_stack", "custom", nodes.AUTOCAST_OFF)
    return all(part.meta.get(key) == whole.meta.get(key) for key in keys)
