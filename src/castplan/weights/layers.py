"""What a layer with integer weights computes, in plain torch ops. Each runtime's kernel must give the same.

These functions stand in converted graphs, so pickles name them, and exporters trace or translate them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from castplan._pickles import stored_as
from castplan.core.precisions import INPUT_GROUP, INTEGER_PRECISIONS, Inputs, Integers
from castplan.ops.layers import Geometry
from castplan.weights.rounding import decoded, unpacked

LARGEST_BYTE, LARGEST_SIGNED = 255, 127
SMALLEST_PEAK = 1e-20  # A row of zeros is divided by this.
_PIECE = 1 << 20  # More weights than this are decoded in pieces, which stay in the cache.


def rounded_inputs(x: Tensor, integers: Integers) -> Tensor:
    """For fixed scales, the input must be on the scale of a byte already."""
    if integers.inputs is Inputs.FP32:
        return x
    if integers.inputs is Inputs.FIXED:
        return x.round().clamp_(0, LARGEST_BYTE)
    groups = x.unflatten(-1, (-1, INPUT_GROUP)) if integers.inputs is Inputs.BY_GROUP else x
    steps = groups.abs().amax(-1, keepdim=True).clamp_min(SMALLEST_PEAK) / LARGEST_SIGNED
    return (groups / steps).round_().mul_(steps).reshape(x.shape)


@stored_as("integer linear")
def integer_linear(x: Tensor, stored: Tensor, scales: Tensor, bias: Tensor | None, scheme: str, kernel: str) -> Tensor:
    x = rounded_inputs(x, integers_of(scheme))
    if stored.numel() <= _PIECE or torch.compiler.is_compiling():
        result = _product(x, stored, scales)
        return result if bias is None else result + bias
    result, step = x.new_empty(*x.shape[:-1], len(stored)), max(_PIECE // x.shape[-1], 1)
    for outputs in (slice(start, start + step) for start in range(0, len(stored), step)):
        result[..., outputs] = _product(x, stored[outputs], scales[outputs])
    return result if bias is None else result.add_(bias)


def _product(x: Tensor, stored: Tensor, scales: Tensor) -> Tensor:
    if scales.shape[1] == 1:  # Whole numbers add up exactly, as they do in an integer kernel.
        return functional.linear(x, unpacked(stored)) * scales.float().squeeze(1)
    return functional.linear(x, decoded(stored, scales))


@stored_as("integer convolution")
def integer_convolution(
    x: Tensor, stored: Tensor, scales: Tensor, bias: Tensor | None, scheme: str, geometry: Geometry
) -> Tensor:
    padding, stride, dilation, groups = geometry
    x = rounded_inputs(x, integers_of(scheme))
    return functional.conv2d(x, stored.float() * scales[..., None, None], bias, stride, padding, dilation, groups)


@stored_as("integer lookup")
def integer_lookup(indices: Tensor, stored: Tensor, scales: Tensor, scheme: str) -> Tensor:
    numbers = unpacked(functional.embedding(indices, stored))
    groups = numbers.unflatten(-1, (scales.shape[1], -1))
    return (groups * functional.embedding(indices, scales).float().unsqueeze(-1)).flatten(-2)


def attributes_of(scheme: str, geometry: Geometry = ()) -> dict[str, Any]:
    """The attributes of an integer layer's node in an ONNX graph."""
    integers = integers_of(scheme)
    convolution = convolution_attributes(geometry) if geometry else {}
    return {"bits": integers.bits, "inputs": integers.inputs.name, **convolution}


def convolution_attributes(geometry: Geometry) -> dict[str, Any]:
    padding, stride, dilation, groups = geometry
    return {"pads": [*padding, *padding], "strides": list(stride), "dilations": list(dilation), "group": groups}


def integers_of(scheme: str) -> Integers:
    integers = INTEGER_PRECISIONS[scheme].integers
    assert integers is not None
    return integers
