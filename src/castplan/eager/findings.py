"""What an audit found, as data and as text."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch


@dataclass
class Activity:
    """What one module ran itself, forward and backward."""

    dtypes: set[torch.dtype] = field(default_factory=set)  # The dtypes of the float tensors that reached its kernels.
    heavy_dtypes: set[torch.dtype] = field(default_factory=set)  # The same, for matmuls, convolutions and attention.
    flops: int = 0
    low_flops: int = 0
    casts: Counter[tuple[torch.dtype, torch.dtype]] = field(default_factory=Counter)


class Finding(NamedTuple):
    module: str
    op: str
    phase: str  # "forward" or "backward"
    source: str
    text: str

    def __str__(self) -> str:
        place = ", ".join(filter(None, (self.phase, self.source)))
        return f"{self.op} in {label(self.module)} ({place}) {self.text}"


OUTSIDE = "(outside the model)"


@dataclass
class Audit:
    # The modules by path, in the order in which they first ran.
    modules: dict[str, Activity] = field(default_factory=dict)
    first_nonfinite: Finding | None = None
    undone_floats: list[Finding] = field(default_factory=list)
    mixed_dtypes: list[Finding] = field(default_factory=list)

    @property
    def low_share(self) -> float:
        """The share of heavy FLOPs that ran low."""
        flops = sum(activity.flops for activity in self.modules.values())
        return sum(activity.low_flops for activity in self.modules.values()) / flops if flops else 0.0

    @property
    def casts(self) -> int:
        return sum(activity.casts.total() for activity in self.modules.values())

    def __str__(self) -> str:
        if not self.modules:
            return "Nothing ran. Call the model inside the with block, in the same thread."
        rows = [("module", "dtypes at kernels", "low FLOPs", "casts")]
        rows += [_row(path, activity) for path, activity in self.modules.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        is_on = (
            any(dtype.itemsize == 2 for activity in self.modules.values() for dtype in activity.dtypes)
            or self.low_share
        )
        state = "on" if is_on else "off"
        verdict = f"Mixed precision is {state}: {self.low_share:.0%} of heavy FLOPs ran low, with {self.casts} casts."
        findings = [*filter(None, [self.first_nonfinite]), *self.undone_floats, *self.mixed_dtypes]
        return "\n".join([verdict, "", *table, *([""] if findings else []), *map(str, findings)])


def label(path: str) -> str:
    return path or "(model)"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _row(path: str, activity: Activity) -> tuple[str, str, str, str]:
    share = f"{activity.low_flops / activity.flops:.0%}" if activity.flops else "-"
    casts = (f"{count} to {dtype_name(after)}" for after, count in _by_target(activity).items())
    return label(path), ", ".join(sorted(map(dtype_name, activity.dtypes))) or "-", share, ", ".join(casts) or "-"


def _by_target(activity: Activity) -> Counter[torch.dtype]:
    return Counter(after for _, after in activity.casts.elements())
