"""The input sizes for which a captured graph is valid."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

# One entry for each flat input: a tensor's shape, or the input itself.
Shapes = Sequence[Any]
Axis = tuple[int, int]  # (input, dimension)

# Conditions are Python expressions in which s[1][0] is the first dimension of the second input.
_SIZE = re.compile(r"\bs\[(\d+)\](?:\[(\d+)\])?")


@dataclass(frozen=True)
class Sizes:
    conditions: tuple[str, ...] = ()
    # Further sets of conditions under which the graph was found to hold, each for sizes of 1.
    corners: tuple[tuple[str, ...], ...] = ()

    def __post_init__(self) -> None:
        vars(self)["_accept"] = _compiled(self.expression)  # it runs on every call

    def __reduce__(self) -> Any:
        return Sizes, (self.conditions, self.corners)

    @property
    def regions(self) -> tuple[tuple[str, ...], ...]:
        return (self.conditions, *self.corners)

    @property
    def expression(self) -> str:
        return " or ".join(" and ".join(f"({part})" for part in region) or "True" for region in self.regions)

    def accept(self, shapes: Shapes) -> bool:
        return _passes(self._accept, shapes)  # type: ignore[attr-defined]

    def region_of(self, shapes: Shapes) -> tuple[str, ...]:
        """The set of conditions that comes closest to holding."""
        return min(self.regions, key=lambda region: sum(not holds(part, shapes) for part in region))

    def broken_by(self, shapes: Shapes) -> list[str]:
        return [part for part in self.region_of(shapes) if not holds(part, shapes)]

    def limits(self) -> list[str]:
        """The conditions that no corner lifts."""
        return [part for part in self.conditions if all(part in corner for corner in self.corners)]

    def simple_limits(self) -> tuple[str, ...]:
        """Those that make two sizes equal, or bound one from above."""
        size = r"s\[\d+\]\[\d+\]"
        return tuple(part for part in self.limits() if re.fullmatch(rf"{size} (== {size}|<= \d+)", part))

    def corner_limits(self) -> list[str]:
        """The bounds that a corner adds, beyond telling sizes of 1 from the rest."""

        def is_bound(part: str) -> bool:
            at_one, *larger = (holds(_SIZE.sub(str(size), part), ()) for size in (1, 3, 1 << 20))
            return not all(larger) and (any(larger) or not at_one)

        added = dict.fromkeys(part for corner in self.corners for part in corner if part not in self.conditions)
        return [f"{part} (where another size is 1)" for part in added if is_bound(part)]


def shapes_of(inputs: Sequence[Any]) -> Shapes:
    return [value.shape if isinstance(value, torch.Tensor) else value for value in inputs]


def holds(condition: str, shapes: Shapes) -> bool:
    return _passes(_compiled(condition), shapes)


def _passes(check: Callable[[Shapes], Any], shapes: Shapes) -> bool:
    try:
        return bool(check(shapes))
    except ZeroDivisionError:
        return False


@lru_cache(maxsize=1024)
def _compiled(condition: str) -> Callable[[Shapes], Any]:
    return eval(f"lambda s: {condition}", {"math": math, "torch": torch, "inf": math.inf})


def only_excludes_empty(condition: str) -> bool:
    """True of a lower bound on sums and products of sizes that sizes of 1 already meet."""
    at_one = _SIZE.sub("1", condition)
    return bool(axes_in(condition) and re.fullmatch(r"\d+ < [\d*+ ]+", at_one)) and holds(at_one, ())


def axes_in(condition: str) -> list[Axis]:
    return [(int(index), int(axis)) for index, axis in _SIZE.findall(condition) if axis]


def spell(condition: str, names: Sequence[str], size: str = ".shape[{}]") -> str:
    """Write a condition with the inputs' names."""
    return _SIZE.sub(lambda found: names[int(found[1])] + (size.format(found[2]) if found[2] else ""), condition)
