"""What the user wants. A policy names no op of any one graph, so it is portable between models."""

import math
from dataclasses import dataclass

from castplan.base.errors import CastplanError, did_you_mean
from castplan.core.arm_cpus import BY_NAME, KNOWN
from castplan.core.precisions import INTEGER_DTYPES, LOW_FORMATS
from castplan.core.targets import TARGETS, Target

METRICS = ("auto", "l2", "logits", "kl", "cosine", "top1", "absolute", "detections", "spectral")
CUSTOM_METRIC = "custom"  # It stands for a function, which a plan file cannot hold.


@dataclass(frozen=True)
class Policy:
    dtype: str = "auto"
    tolerance: float | None = 1e-2
    metric: str = "auto"
    keep_fp32: tuple[str, ...] = ()
    force_low: tuple[str, ...] = ()
    target: str = "generic"
    io: str = "keep"
    cpu: str | None = None  # The ARM CPU that the plan is for, if that is not the host.
    integers: str | None = None  # The narrowest integers that may be used, if the user named them as the dtype.

    def __post_init__(self) -> None:
        _check_choice("dtype", self.dtype, ("auto", *LOW_FORMATS, *INTEGER_DTYPES))
        if self.dtype in INTEGER_DTYPES:  # `dtype` is that of the ops that stay floats.
            vars(self).update(integers=self.dtype, dtype="auto")
        _check_choice("target", self.target, tuple(TARGETS))
        _check_choice("io", self.io, ("keep", "low"))
        if self.metric != CUSTOM_METRIC:
            _check_choice("metric", self.metric, METRICS)
        if self.cpu is not None and (not isinstance(self.cpu, str) or self.cpu not in BY_NAME):
            raise CastplanError(f"Unknown CPU {self.cpu!r}.{did_you_mean(str(self.cpu), BY_NAME)} {KNOWN}")
        if self.cpu is not None and not self.goal.takes_cpu:
            choices = " or ".join(f'"{name}"' for name, target in TARGETS.items() if target.takes_cpu)
            raise CastplanError(f'cpu is for target={choices}, not for "{self.target}".')
        if self.integers is not None:
            self._check_integers()
        tolerance = self.tolerance
        is_number = isinstance(tolerance, int | float) and not isinstance(tolerance, bool)
        if tolerance is not None and not (is_number and 0 <= tolerance < math.inf):
            raise CastplanError(
                f"tolerance must be a finite number, 0 or more, not {tolerance!r}. "
                "Use None to apply the rules with no search."
            )

    def _check_integers(self) -> None:
        _check_choice("integers", self.integers, INTEGER_DTYPES)
        if self.cpu or not self.goal.integers:
            whose = f"A plan for the CPU {self.cpu}" if self.cpu else f'target="{self.target}"'
            choices = ", ".join(f'"{name}"' for name, target in TARGETS.items() if target.integers)
            raise CastplanError(
                f"{whose} has float schemes alone, so it cannot use {self.integers}. Leave dtype out, or convert for "
                f"this machine with one of the targets {choices}."
            )

    def allowed_integers(self, by_default: tuple[str, ...]) -> tuple[str, ...]:
        """`by_default` are those of dtype="auto"."""
        if self.integers is not None:
            return INTEGER_DTYPES[: INTEGER_DTYPES.index(self.integers) + 1]
        return by_default if self.dtype == "auto" else ()

    def check_fits(self, asked: "Policy") -> None:
        """Refuses options that differ from both their defaults and this policy, which is a saved plan's."""
        for option in ("dtype", "keep_fp32", "force_low", "target", "io", "cpu"):
            wanted, planned = getattr(asked, option), getattr(self, option)
            if wanted not in (getattr(Policy(), option), planned):
                raise CastplanError(
                    f"{option}={wanted!r} conflicts with the plan, which was made with {option}={planned!r}. "
                    "A plan is applied as it is: leave out one or the other."
                )

    @property
    def goal(self) -> Target:
        """The row of the target table that `target` names."""
        return TARGETS[self.target]

    @property
    def limit(self) -> float:
        """The tolerance, as a number that can always be compared."""
        return math.inf if self.tolerance is None else self.tolerance


def _check_choice(option: str, value: object, legal: tuple[str, ...]) -> None:
    if value not in legal:
        raise CastplanError(f"{option} must be one of {', '.join(map(repr, legal))}, not {value!r}.")
