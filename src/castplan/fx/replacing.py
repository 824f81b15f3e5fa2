"""Swaps ops of a converted module for Python functions, which the next export then traces."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import fx

from castplan.fx.module import new_module, parts_of
from castplan.fx.portable import Exportable, nodes_of

Replacement = Callable[[fx.Node], Callable[..., Any] | None]


def with_ops_replaced(source: Exportable, replacement: Replacement) -> Exportable:
    """A twin that shares the source's weights, or the source itself if `replacement` gives None for every node."""
    parts = parts_of(source.module)
    functions = [replacement(node) if node.op == "call_function" else None for node in nodes_of(parts.code)]
    if not any(functions):
        return source
    code = copy.deepcopy(parts.code)
    for node, function in zip(nodes_of(code), functions, strict=True):
        node.target = function or node.target
    for module in code.modules():
        if isinstance(module, fx.GraphModule):
            module.recompile()
    return replace(source, module=new_module(*parts._replace(code=code)))
