"""How each weight is stored under a plan: in which dtype, scaled, or with a batch norm folded in."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.nn.utils.fusion import fuse_conv_bn_weights

from castplan.capture.torchscript import ir
from castplan.capture.torchscript._compat import Node, Value
from castplan.capture.torchscript.describe import QUERIES, Index
from castplan.core.edits import Edits
from castplan.core.graph import Graph
from castplan.core.precisions import FP32
from castplan.core.rules import Kind
from castplan.ops.aten import kind_of
from castplan.weights.store import Copies, Weight


class Stored(NamedTuple):
    name: str
    tensor: torch.Tensor


class Storing:
    def __init__(
        self,
        graph: Graph,
        index: Index,
        edits: Edits,
        weights: Mapping[Value, Weight],
        copies: Copies,
    ) -> None:
        self._index, self._weights, self._copies = index, weights, copies
        plan = edits.plan
        self.homes = {**edits.homes, **{root: read.dtype for root, read in edits.scaled_weights.items()}}
        self.scales = {index.weights[root]: read.scale for root, read in edits.scaled_weights.items()}
        self._dtypes = {weight: getattr(torch, self.homes[root]) for root, weight in index.weights.items()}

        self.folded_away: set[Node] = set()
        self.replacements: dict[Node, dict[str, Stored]] = {}
        for node, (number, *_) in index.ops.items():
            if node.kind() == "aten::batch_norm" and (layer := node.inputsAt(0).node()) in index.ops:
                before, decision = plan.ops[index.ops[layer][0]], plan.ops[number]
                if before.result_dtype == decision.dtype != FP32 and self._is_foldable(layer, node):
                    self._fold(layer, node, getattr(torch, decision.dtype))

    def is_scaled(self, value: Value) -> bool:
        return self._weights.get(value) in self.scales

    def stored_for(self, value: Value) -> Stored | None:
        weight = self._weights.get(value)
        if weight is None:
            return None
        dtype = self._dtypes.get(weight, weight.tensor.dtype)
        if weight in self.scales:
            return Stored(f"{weight.names[0]}_folded", (weight.tensor * self.scales[weight]).to(dtype))
        is_same = dtype == weight.tensor.dtype
        return Stored(weight.names[0], weight.tensor if is_same else self._copies.get(weight.tensor, dtype))

    def _is_foldable(self, layer: Node, norm: Node) -> bool:
        own, theirs = ir.arguments_of(norm), ir.arguments_of(layer)
        is_transposed = "transpose" in layer.kind() or ("transposed" in theirs and ir.constant_of(theirs["transposed"]))
        if kind_of(layer.kind()) is not Kind.CONVOLUTION or is_transposed:
            return False
        parameters = (*(own[name] for name in list(own)[1:]), theirs["weight"], theirs["bias"])
        readers = [use.user for use in layer.output().uses() if use.user.kind() not in QUERIES]
        return (
            all(value.node().kind() == ir.CONSTANT for value in parameters)
            and len(readers) == len(theirs["weight"].uses()) == 1
            and ir.constant_of(own["running_mean"]).shape == ir.constant_of(theirs["weight"]).shape[:1]
        )

    def _fold(self, layer: Node, norm: Node, dtype: torch.dtype) -> None:
        own, theirs = ({name: ir.constant_of(v) for name, v in ir.arguments_of(op).items()} for op in (norm, layer))
        statistics = (own[name] for name in ("running_mean", "running_var", "eps", "weight", "bias"))
        weight, bias = (
            fused.detach().to(dtype) for fused in fuse_conv_bn_weights(theirs["weight"], theirs["bias"], *statistics)
        )
        if weight.isfinite().all() and bias.isfinite().all():
            name = self._weights[ir.arguments_of(layer)["weight"]].names[0]
            self.replacements[layer] = {
                "weight": Stored(f"{name}_folded", weight),
                "bias": Stored(f"{name}_folded_bias", bias),
            }
            self.folded_away.add(norm)
