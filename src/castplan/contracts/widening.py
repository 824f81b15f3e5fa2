"""Runs a module whose weights are in the wrong dtype, without changing them under another thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from castplan.process._compat import MODULE_REGISTRIES


def weights_in(module: nn.Module) -> list[torch.Tensor]:
    return [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]


@contextmanager
def with_cast_weights(module: nn.Module, cast: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[nn.Module]:
    """Yield a shallow twin. What its forward does to buffers and attributes is then done to the module."""
    buffers: list[tuple[dict, dict, str, torch.Tensor]] = []
    attributes: list[tuple[nn.Module, nn.Module, dict]] = []

    def twin_of(original: nn.Module) -> nn.Module:
        twin = object.__new__(type(original))
        # An override of a method is bound to the original, and whatever it declared already holds here.
        state = {
            name: value for name, value in vars(original).items() if getattr(value, "module", None) is not original
        }
        registries = [state[registry] for registry in MODULE_REGISTRIES]
        parameters, own_buffers, children = map(dict, registries)
        for tensors in (parameters, own_buffers):
            tensors |= {name: cast(x) for name, x in tensors.items() if x is not None and x.is_floating_point()}
        children |= {name: twin_of(child) for name, child in children.items() if child is not None}
        state |= zip(MODULE_REGISTRIES, (parameters, own_buffers, children), strict=True)
        vars(twin).update(state)
        buffers.extend((registries[1], own_buffers, name, x) for name, x in own_buffers.items())
        attributes.append((original, twin, state))
        return twin

    yield twin_of(module)
    for originals, twins, name, made in buffers:
        if twins[name] is not made:
            originals[name] = twins[name]
        elif made is not originals[name]:
            originals[name].data.copy_(made.detach())  # Batch norm updates its statistics without a trace.
    for original, twin, state in attributes:
        for name, value in vars(twin).items():
            if (name not in state or value is not state[name]) and not isinstance(original, nn.RNNBase):
                vars(original)[name] = value  # An RNN only caches its weights, which are the twin's.
