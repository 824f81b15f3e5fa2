"""A module that only holds weights, under their dotted names."""

from collections.abc import Iterable

from torch import nn

from castplan.frontends.exported.weights import Kind, Weight


def weight_tree(weights: Iterable[Weight]) -> nn.Module:
    """Each weight is stored once, under its first name."""
    root = nn.Module()
    for weight in weights:
        *parents, name = weight.names[0].split(".")
        owner = root
        for parent in parents:
            if parent not in owner._modules:
                owner._modules[parent] = nn.Module()
            owner = owner._modules[parent]  # type: ignore[assignment]
        if weight.kind is Kind.PARAMETER:
            owner.register_parameter(name, nn.Parameter(weight.tensor.detach(), requires_grad=False))
        else:
            owner.register_buffer(name, weight.tensor.detach())
    return root.eval()
