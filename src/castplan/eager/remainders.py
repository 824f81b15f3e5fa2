"""What rounding took from a weight, in one byte an element. It gives an FP32 reference with no FP32 copy."""

import torch

_LEVELS = 254  # A rounding error is within half a step either way, which so fills an int8.


def remainder_of(exact: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
    lost = exact.float() - stored
    return lost.div_(_steps(stored)).mul_(_LEVELS).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127).to(torch.int8)


def restored(stored: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor:
    """The weight in FP32, with eight more bits than it is stored in."""
    return _steps(stored).mul_(remainder.to(stored.device)).div_(_LEVELS).add_(stored)


def _steps(stored: torch.Tensor) -> torch.Tensor:
    """Gives, for each element, a step that is at least the distance to the next number of its dtype."""
    low = torch.finfo(stored.dtype)
    return stored.float().abs_().clamp_(low.smallest_normal, low.max).mul_(low.eps)
