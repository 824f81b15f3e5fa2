"""The manual's metrics, written out again so that no figure rests on castplan's own code."""

import math
import statistics
from collections.abc import Iterable

from torch import Tensor


def usual_size(outputs: Iterable[Tensor]) -> float:
    return statistics.median(float(output.square().mean().sqrt()) for output in outputs)


def l2_error(want: Tensor, got: Tensor, usual: float = 0.0) -> float:
    """An output below half of its usual size is judged against that half."""
    size = max(float(want.norm()), 0.5 * usual * want.numel() ** 0.5)
    return float((got.float() - want).norm().nan_to_num(math.inf, math.inf)) / size


def logits_error(want: Tensor, got: Tensor, usual: float = 0.0) -> float:
    moved = (got.float().softmax(-1) - want.softmax(-1)).abs().sum(-1).mean() / 2
    return max(l2_error(want, got, usual), float(moved))


def kl_divergence(want: Tensor, got: Tensor) -> float:
    """In nats a row. Double precision keeps a tiny one from drowning in the rounding of the sum."""
    pairs = zip(want, got, strict=True)
    logs = ((exact.double().log_softmax(-1), rounded.double().log_softmax(-1)) for exact, rounded in pairs)
    return statistics.mean(float((exact.exp() * (exact - rounded)).sum(-1).mean()) for exact, rounded in logs)
