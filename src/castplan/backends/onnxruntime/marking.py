"""Has the exporter write each layer with integer weights as one node, which is spelt out for a runtime afterwards."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from castplan.backends.writing.indices import beyond_if_negative, is_counted_up
from castplan.onnxlib.integers import DOMAIN
from castplan.ops.layers import Geometry
from castplan.weights.layers import attributes_of, integer_convolution, integer_linear, integer_lookup


def as_one_node(node: fx.Node) -> Callable[..., Any] | None:
    if node.target is integer_lookup:
        return _lookup if is_counted_up(node.args[0]) else _checked_lookup
    return _linear if node.target is integer_linear else _convolution if node.target is integer_convolution else None


def _linear(x: Tensor, stored: Tensor, scales: Tensor, bias: Tensor | None, scheme: str, kernel: str) -> Tensor:
    attributes = attributes_of(scheme) | {"kernel": kernel}
    return _node("Linear", (x, stored, scales, bias), attributes, (*x.shape[:-1], len(stored)))


def _convolution(
    x: Tensor, stored: Tensor, scales: Tensor, bias: Tensor | None, scheme: str, geometry: Geometry
) -> Tensor:
    padding, stride, dilation, _ = geometry
    sides = zip(x.shape[2:], stored.shape[2:], padding, stride, dilation, strict=True)
    sizes = [(side + 2 * pad - gap * (taps - 1) - 1) // step + 1 for side, taps, pad, step, gap in sides]
    attributes = attributes_of(scheme, geometry)
    return _node("Convolution", (x, stored, scales, bias), attributes, (x.shape[0], len(stored), *sizes))


def _lookup(indices: Tensor, stored: Tensor, scales: Tensor, scheme: str) -> Tensor:
    attributes = attributes_of(scheme)
    return _node(
        "Lookup", (indices, stored, scales), attributes, (*indices.shape, stored.shape[1] * 8 // attributes["bits"])
    )


def _checked_lookup(indices: Tensor, stored: Tensor, scales: Tensor, scheme: str) -> Tensor:
    return _lookup(beyond_if_negative(indices, len(stored)), stored, scales, scheme)


def _node(
    op_type: str, inputs: tuple[Tensor | None, ...], attributes: dict[str, Any], shape: tuple[Any, ...]
) -> Tensor:
    given = [tensor for tensor in inputs if tensor is not None]
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{op_type}", given, attributes, dtype=torch.float32, shape=shape, version=1
    )
