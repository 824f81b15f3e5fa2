"""Ops that torch's exporter translates wrongly or not at all, written with ops that it gets right."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from castplan.backends.writing.indices import checked_classes, without_negative_indices

aten = torch.ops.aten


def respelled(node: fx.Node) -> Callable[..., Any] | None:
    operator: Any = _FUNCTIONS.get(node.target, node.target)
    own = checked_classes(node) or without_negative_indices(node, operator)
    return own or _FUNCTIONS.get(node.target) or _for_complex_numbers(node)


def _for_complex_numbers(node: fx.Node) -> Callable[..., Any] | None:
    """The exporter cannot add an axis to a complex tensor, which a rotary embedding does."""

    def unsqueeze(x: Tensor, dim: int) -> Tensor:
        if not x.is_complex():
            return x.unsqueeze(dim)
        return torch.view_as_complex(torch.view_as_real(x).unsqueeze(dim % (x.dim() + 1)))

    makers = (aten.polar.default, aten.view_as_complex.default) if node.target is aten.unsqueeze.default else ()
    return unsqueeze if any(node.graph.find_nodes(op="call_function", target=maker) for maker in makers) else None


def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    """ONNX has no mean, and always includes the old value."""
    for axis, size in enumerate(index.shape):
        source = source.narrow(axis, 0, size)
    if include_self and reduce != "mean":
        return x.scatter_reduce(dim, index, source, reduce)
    limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
    neutral = {"prod": 1, "amax": limits.min, "amin": limits.max}.get(reduce, 0)
    start = x if include_self else x.scatter(dim, index, torch.full_like(source, neutral))
    if reduce != "mean":
        return start.scatter_reduce(dim, index, source, reduce)
    counts = torch.full_like(x, int(include_self)).scatter_add(dim, index, torch.ones_like(source)).clamp(min=1)
    return start.scatter_add(dim, index, source).div(counts, rounding_mode=None if x.is_floating_point() else "floor")


def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    spread = index.long().view([-1 if axis == dim % x.dim() else 1 for axis in range(x.dim())]).expand_as(source)
    return scatter_reduce(x, dim, spread, source, reduce, include_self)


def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """ONNX has no histogram. A router counts the tokens of each expert with one."""
    values = x.flatten().float()
    low, high = (values.min(), values.max()) if min == max else (values.new_full((), min), values.new_full((), max))
    is_point = (low == high).float()
    low, high = low - is_point, high + is_point
    places = ((values - low) * bins / (high - low)).long().clamp(max=bins - 1)
    places = places.masked_fill(~((values >= low) & (values <= high)), -1)
    return (places[:, None] == torch.arange(bins, device=x.device)).long().sum(0).to(x.dtype)


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def written(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x.copy_(function(x, *args, **kwargs))

    return written


class _Pieces:
    """The graph only indexes the result, so each piece can be a slice."""

    def __init__(self, x: Tensor, length: Any, dim: int) -> None:
        self._x, self._length, self._dim = x, length, dim

    def __getitem__(self, number: int) -> Tensor:
        return aten.slice.Tensor(self._x, self._dim, number * self._length, (number + 1) * self._length)


def split(x: Tensor, length: Any, dim: int = 0) -> Any:
    is_fixed = isinstance(x.shape[dim], int) and isinstance(length, int)
    return x.split(length, dim) if is_fixed else _Pieces(x, length, dim)


def chunk(x: Tensor, count: int, dim: int = 0) -> Any:
    size = x.shape[dim]
    return x.chunk(count, dim) if isinstance(size, int) else _Pieces(x, (size + count - 1) // count, dim)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    aten.scatter_reduce.two: scatter_reduce,
    aten.scatter_reduce_.two: _in_place(scatter_reduce),
    aten.index_reduce.default: index_reduce,
    aten.index_reduce_.default: _in_place(index_reduce),
    aten.histc.default: histc,
    aten.split.Tensor: split,
    aten.chunk.default: chunk,
}
