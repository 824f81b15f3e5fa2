"""Devices as users name them, and moves between them."""

from collections.abc import Callable
from typing import Any

import torch

from castplan.base.errors import CastplanError


def parse_device(name: Any) -> torch.device:
    try:
        return torch.device(name)
    except (RuntimeError, TypeError):
        raise CastplanError(f'{name!r} is not a device. Give one such as "cpu", "cuda" or "cuda:1".') from None


def is_present(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    is_ours = accelerator is not None and accelerator.type == device.type
    return device.type == "cpu" or (is_ours and (device.index or 0) < torch.accelerator.device_count())


def with_float64(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, on a device that has float64. Apple's MPS does not."""
    return tensor.cpu() if tensor.device.type == "mps" else tensor


def refuse_casts(convert: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> torch.device:
    """`.to()`, `.cuda()` and `.half()` all give a module's `_apply` such a function. Returns where it moves to."""
    for dtype in (torch.float32, torch.float16):
        probe = convert(torch.empty(0, 0, 0, 0, dtype=dtype, device=device))
        if probe.dtype != dtype:
            raise CastplanError(
                "This model's dtypes are set by its plan, so it cannot be cast. Use .to(device) alone, or convert "
                "again with another dtype."
            )
    return probe.device
