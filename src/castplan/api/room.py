"""What converting a large model will need at the least."""

from typing import Any

from torch import nn

from castplan.backends.in_runtime import has_race
from castplan.base.room import check_disk, check_memory
from castplan.core.policy import Policy
from castplan.process.mapping import is_large

_FOR_ACTIVATIONS = 1 << 30
_COPIES_OF_A_LAYER = 3  # Its weights, their gradient and their rounding are in memory together.
# As shares of the FP32 weights.
_LOW_COPIES, _FILES_TRIED, _IN_4_BITS = 0.5, 1.0, 0.125


def fp32_bytes_of(model: Any) -> list[int]:
    """Of each weight. A file is read later, so nothing is known of its weights yet."""
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    return [4 * weight.numel() for weight in weights if not nn.parameter.is_lazy(weight)]


def check_room(model: Any, policy: Policy, generates: bool) -> None:
    if not is_large(total := sum(sizes := fp32_bytes_of(model))):
        return
    in_a_runtime, job = policy.goal.format is not None, "Converting this model"
    check_disk(total * (_LOW_COPIES + _FILES_TRIED * in_a_runtime), job)
    loaded = total * (1 if has_race(policy, total, generates) else _IN_4_BITS) * in_a_runtime
    needed = _FOR_ACTIVATIONS + max(loaded, _COPIES_OF_A_LAYER * max(sizes))
    check_memory(needed, job, "Convert it on a machine that has more.")
