"""Devices as users name them."""

from typing import Any

import torch

from castplan.errors import CastplanError


def parse_device(name: Any) -> torch.device:
    try:
        return torch.device(name)
    except (RuntimeError, TypeError):
        raise CastplanError(f'{name!r} is not a device. Give one such as "cpu", "cuda" or "cuda:1".') from None


def is_present(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    is_ours = accelerator is not None and accelerator.type == device.type
    return device.type == "cpu" or (is_ours and (device.index or 0) < torch.accelerator.device_count())
