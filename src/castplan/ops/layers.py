"""Linear layers and 2-D convolutions, however a model spells them. These are the ops that kernels can take over."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# A convolution's padding, stride, dilation and groups. A linear layer has none.
Geometry = tuple[Any, ...]

_ARGUMENTS = {
    "aten::linear": ("activation", "weight", "bias"),
    "aten::addmm": ("bias", "activation", "weight"),
    "aten::mm": ("activation", "weight"),
    "aten::matmul": ("activation", "weight"),
    "aten::conv2d": ("activation", "weight", "bias", "stride", "padding", "dilation", "groups"),
}


class Layer(NamedTuple):
    """Its operands are tensors, or the nodes of a graph."""

    activation: Any
    weight: Any
    bias: Any
    is_transposed: bool  # Whether the weight is stored as (in, out).
    geometry: Geometry


def layer_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Layer | None:
    if name not in _ARGUMENTS or kwargs:
        return None
    given = {"stride": 1, "padding": 0, "dilation": 1} | dict(zip(_ARGUMENTS[name], args, strict=False))
    operands = given["activation"], given["weight"], given.get("bias")
    if name != "aten::conv2d":
        return Layer(*operands, name != "aten::linear", ())
    if isinstance(given["padding"], str):
        return None
    pairs = (_pair(given[each]) for each in ("padding", "stride", "dilation"))
    return Layer(*operands, False, (*pairs, given.get("groups", 1)))


def _pair(sizes: Any) -> tuple[int, int]:
    return (sizes, sizes) if isinstance(sizes, int) else (sizes[0], sizes[-1])
