"""Calls the commonest ops through torch's own bindings, which parse arguments in a third of the time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

aten = torch.ops.aten

_METHODS = {
    aten.contiguous.default: "contiguous",
    aten.expand.default: "expand",
    aten.sym_size.int: "size",
    aten.to.dtype: "to",
}
_FUNCTIONS: dict[Any, Any] = {
    aten.add.Tensor: torch.add,
    aten.addmm.default: torch.addmm,
    aten.gelu.default: F.gelu,
    aten.layer_norm.default: torch.layer_norm,
    aten.linear.default: F.linear,
    aten.mean.dim: torch.mean,
    aten.mul.Tensor: torch.mul,
    aten.permute.default: torch.permute,
    aten.pow.Tensor_Scalar: torch.pow,
    aten.relu.default: torch.relu,
    aten.reshape.default: torch.reshape,
    aten.rsqrt.default: torch.rsqrt,
    aten.scaled_dot_product_attention.default: F.scaled_dot_product_attention,
    aten.transpose.int: torch.transpose,
    aten.unsqueeze.default: torch.unsqueeze,
}


def call_directly(graph: fx.Graph) -> fx.Graph:
    direct = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.target in _METHODS:
            copies[node] = direct.call_method(_METHODS[node.target], args, kwargs)
        elif node.target in _FUNCTIONS:
            copies[node] = direct.call_function(_FUNCTIONS[node.target], args, kwargs)
        else:
            copies[node] = direct.node_copy(node, copies.__getitem__)
    return direct
