"""What FSDP, in either version, does to a module."""

import torch
from torch import nn


def is_sharded(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


def weights_of_this_call(module: nn.Module) -> list[torch.Tensor]:
    """While a module runs, the first FSDP has views of one flat parameter in place of its parameters."""
    attributes = [value for part in module.modules() if is_sharded(part) for value in vars(part).values()]
    return [*module.parameters(), *(value for value in attributes if _is_flattened(value))]


def _is_flattened(value: object) -> bool:
    base = value._base if isinstance(value, torch.Tensor) else None
    return getattr(base, "_is_flat_param", False)
