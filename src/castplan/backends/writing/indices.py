"""Indices that torch refuses, and that other runtimes would answer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from castplan.core.graph import plain_name
from castplan.fx import nodes

aten = torch.ops.aten

_TABLES = ("embedding", "embedding_bag")
_ALONG_A_DIMENSION = "index_select gather scatter scatter_add scatter_reduce index_add index_copy index_reduce".split()


def checked_classes(node: fx.Node) -> Callable[..., Any] | None:
    """Exporters write `one_hot` as a comparison, which gives a row of zeros for a class that is out of range."""

    def one_hot(classes: Tensor, num_classes: Any) -> Tensor:
        known = torch.arange(num_classes, device=classes.device)
        checked = aten.embedding.default(known[:, None], beyond_if_negative(classes, num_classes))
        return (checked == known).long()

    is_counted = node.target is aten.one_hot.default and nodes.arguments_of(node).get("num_classes", -1) != -1
    return one_hot if is_counted else None


def without_negative_indices(node: fx.Node, operator: Callable[..., Any]) -> Callable[..., Any] | None:
    """ONNX counts a negative index from the end, even for the ops where torch does not. `operator` does the work."""
    name = plain_name(nodes.name_of(node)) if nodes.name_of(node).startswith("aten::") else ""

    def in_a_table(table: Tensor, indices: Tensor, *args: Any, **kwargs: Any) -> Any:
        return operator(table, beyond_if_negative(indices, table.shape[0]), *args, **kwargs)

    def along_a_dimension(x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
        return operator(x, dim, beyond_if_negative(index, x.shape[dim] if x.dim() else 1), *args, **kwargs)

    if name in _TABLES:
        return None if is_counted_up(node.args[1]) else in_a_table
    return along_a_dimension if name in _ALONG_A_DIMENSION and not is_counted_up(node.args[2]) else None


def beyond_if_negative(indices: Tensor, size: Any) -> Tensor:
    return indices.masked_fill(indices < 0, size)


def is_counted_up(indices: Any) -> bool:
    """Positions come from `arange(length)`, and need no check."""
    source = nodes.base_of(indices)
    return source.target is aten.arange.default
