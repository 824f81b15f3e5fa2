"""Linear layers and 2-D convolutions, however a model spells them. These are the ops that kernels can take over."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from castplan.programs.program import Call

# A convolution's padding, stride, dilation and groups. A linear layer has none.
Geometry = tuple[Any, ...]

LOOKUP = "aten::embedding"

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
    pairs = (_pair(given[option]) for option in ("padding", "stride", "dilation"))
    return Layer(*operands, False, (*pairs, given.get("groups", 1)))


def layer_in(name: str, call: Call) -> Layer | None:
    """A lookup counts too, with its indices for the activation."""
    if name == LOOKUP:
        return Layer(call.args[1], call.args[0], None, False, ())
    return call.layer or layer_of(name, call.args, call.kwargs)


def as_rows(tensor: torch.Tensor, layer: Layer) -> torch.Tensor:
    """The layer's input or result, with a row for each token or pixel."""
    channels_last = tensor.movedim(1, -1) if layer.geometry else tensor
    return channels_last.reshape(-1, channels_last.shape[-1])


def _pair(sizes: Any) -> tuple[int, int]:
    return (sizes, sizes) if isinstance(sizes, int) else (sizes[0], sizes[-1])
