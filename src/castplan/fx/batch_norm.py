"""Folds an inference batch norm into the convolution or linear layer before it, in FP32."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from castplan.core.rules import Kind
from castplan.fx import nodes
from castplan.fx.clean import Cleaned
from castplan.ops.aten import kind_of
from castplan.ops.casting import Emit, run_now

aten = torch.ops.aten

_STATISTICS = ("weight", "bias", "running_mean", "running_var")


@dataclass(frozen=True)
class Foldable:
    layer: fx.Node
    norm: fx.Node
    result: fx.Node  # The norm, or the item that holds its output.
    peak: float  # The largest magnitude among the folded weights.

    @property
    def parameters(self) -> list[fx.Node]:
        given = nodes.arguments_of(self.layer)
        return nodes.nodes_in([given["weight"], given.get("bias")])


def find_foldable(cleaned: Cleaned) -> list[Foldable]:
    written = nodes.written_placeholders(cleaned.graph)

    def is_constant(node: fx.Node | None) -> bool:
        return node is None or (node in cleaned.weights and node not in written and nodes.is_fp32(node))

    found = []
    for norm in cleaned.graph.nodes:
        if kind_of(nodes.name_of(norm)) is not Kind.BATCH_NORM:
            continue
        layer = nodes.first_input(norm)
        own, theirs = nodes.arguments_of(norm), nodes.arguments_of(layer)
        items = [user for user in norm.users if nodes.is_item(user)]
        if not _has_channels_first(layer) or len(layer.users) > 1 or any(item.args[1] for item in items):
            continue
        if own.get("training") or not all(map(is_constant, (*map(own.get, _STATISTICS), theirs.get("bias")))):
            continue
        if is_constant(theirs["weight"]) and len(theirs["weight"].users) == 1 and len(items) <= 1:
            tensors = folded(layer, norm, lambda node: cleaned.weights[node].tensor.detach(), run_now)
            peak = torch.stack([tensor.abs().max() for tensor in tensors]).max().item()
            found.append(Foldable(layer, norm, items[0] if items else norm, peak))
    return found


def folded(layer: fx.Node, norm: fx.Node, read: Callable[[fx.Node], Any], emit: Emit) -> tuple[Any, Any]:
    """The new weight and bias."""
    own, theirs = nodes.arguments_of(norm), nodes.arguments_of(layer)
    gamma, beta, mean, variance, weight, bias = (
        None if node is None else read(node) for node in (*map(own.get, _STATISTICS), *map(theirs.get, _STATISTICS[:2]))
    )
    gain = emit(aten.rsqrt.default, emit(aten.add.Tensor, variance, own["eps"]))
    gain = gain if gamma is None else emit(aten.mul.Tensor, gain, gamma)
    shift = emit(aten.neg.default, mean) if bias is None else emit(aten.sub.Tensor, bias, mean)
    shift = emit(aten.mul.Tensor, shift, gain)
    column = emit(aten.reshape.default, gain, [-1] + [1] * (nodes.example_of(theirs["weight"]).dim() - 1))
    return emit(aten.mul.Tensor, weight, column), shift if beta is None else emit(aten.add.Tensor, shift, beta)


def _has_channels_first(layer: fx.Node) -> bool:
    """True if the weight's first dimension is the result's second."""
    name, given = nodes.name_of(layer), nodes.arguments_of(layer)
    is_convolution = kind_of(name) is Kind.CONVOLUTION and "transpose" not in name and not given.get("transposed")
    if not is_convolution and name != "aten::linear":
        return False
    return nodes.example_of(layer).dim() == nodes.example_of(given["weight"]).dim()
