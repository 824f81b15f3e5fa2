"""The input sizes for which a captured graph is valid."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import torch
from sympy import Function, Indexed, Integer

from castplan._pickles import stored_as
from castplan.base.log import caught, tolerating
from castplan.inputs.conditions import (
    SIZE,
    Axis,
    Condition,
    Shapes,
    compiled,
    holds,
    joined,
    parse,
    parts_of,
    position_of,
    spell,
)
from castplan.inputs.sentences import sentence, sentences

Region = tuple[Condition, ...]  # Conditions that must all hold.

_MOST_SIZES_TO_TRY = 3
_SIZES_TO_TRY = (*range(1, 2049), *range(1 << 20, (1 << 20) + 2049))


@stored_as("converted sizes")
class Sizes:
    """The graph holds under its `conditions`, and also in each of the `corners`, where some sizes are 1."""

    def __init__(self, conditions: Iterable[Condition | str] = (), corners: Iterable[Iterable[Any]] = ()) -> None:
        # Pickles hold the conditions as text, which does not depend on the version of sympy.
        self.regions: list[Region] = [
            tuple(parse(part) if isinstance(part, str) else part for part in region)
            for region in (conditions, *corners)
        ]
        self.conditions, *self.corners = self.regions
        self.expression = joined("Or", [joined("And", region) for region in self.regions])
        self._accept = compiled(self.expression)

    def __reduce__(self) -> Any:
        conditions, *corners = (tuple(map(spell, region)) for region in self.regions)
        return Sizes, (conditions, tuple(corners))

    def accept(self, shapes: Shapes) -> bool:
        """This runs on every call of a converted module, so it touches no sympy object."""
        try:
            return bool(self._accept(shapes))
        except ZeroDivisionError:
            caught("A condition divides by a size of 0, so these sizes are refused.")
            return False

    def region_of(self, shapes: Shapes) -> Region:
        """The set of conditions that comes closest to holding."""
        return min(self.regions, key=lambda region: sum(not holds(part, shapes) for part in region))

    def limits(self) -> list[Condition]:
        """The conditions that no corner lifts."""
        return [part for part in self.conditions if all(part in corner for corner in self.corners)]

    def simple_limits(self) -> list[Condition]:
        return [part for part in self.limits() if equates_sizes(part) or _is_upper_bound(part)]

    def determined_axes(self) -> set[Axis]:
        """The axes whose size is fixed, or must equal an earlier one."""
        found = set()
        for part in self.limits():
            match parts_of(part):
                case ("Eq", Indexed(rank=2) as size, Integer()) | ("Eq", Indexed(rank=2), Indexed(rank=2) as size):
                    found.add(position_of(size))
        return found

    def with_messages(self, names: Sequence[str]) -> list[tuple[Condition, str]]:
        """What a saved file must check, and what it says if a check fails."""
        checks = [(part, sentence(part, names)) for part in self.limits()]
        if self.corners:
            checks.append((self.expression, "This file was not captured for this mix of input sizes"))
        return checks

    def described(self, names: Sequence[str]) -> list[str]:
        """The limits that are worth telling the user, written with the inputs' names."""
        added = dict.fromkeys(part for corner in self.corners for part in corner if part not in self.conditions)
        limits = self.limits()
        always = sentences((part for part in limits if not is_vacuous(part) and not _follows(part, limits)), names)
        in_corners = sentences((part for part in added if not is_vacuous(part, in_corner=True)), names)
        return always + [f"{limit} where another size is 1" for limit in in_corners if limit not in always]


def shapes_of(inputs: Sequence[Any]) -> Shapes:
    return [value.shape if isinstance(value, torch.Tensor) else value for value in inputs]


def equates_sizes(condition: Condition) -> bool:
    match parts_of(condition):
        case "Eq", Indexed(rank=2), Indexed(rank=2):
            return True
    return False


def only_excludes_one(condition: Condition) -> bool:
    """Whether it says no more than that some quantity is not 1, or is above 0 or 1."""
    match parts_of(condition):
        case ("NotEq", stride, Integer() as unit) | ("NotEq", Integer() as unit, stride) if _is_times(stride, unit):
            return not any(part.name == "Mod" for part in condition.atoms(Function))
        case ("NotEq" | "Gt", _, Integer(p=0 | 1)) | ("NotEq" | "Lt", Integer(p=0 | 1), _):
            return not any(part.name == "Mod" for part in condition.atoms(Function))
        case ("GtE", _, Integer(p=0 | 1 | 2)) | ("LtE", Integer(p=0 | 1 | 2), _):
            return True
        case "Or", *parts:
            return any(map(only_excludes_one, parts))
    return False


def _is_times(stride: Condition, unit: Integer) -> bool:
    """Whether it is `unit` times some size, as a stride is."""
    return parts_of(stride)[:2] == ("Mult", unit)


def _follows(condition: Condition, limits: Sequence[Condition]) -> bool:
    """Whether a condition on several sizes adds nothing to their own limits, judging by small and large sizes."""
    sizes = [position_of(size) for size in condition.atoms(Indexed)]
    if not 1 < len(sizes) <= _MOST_SIZES_TO_TRY or any(len(position) != 2 for position in sizes):
        return False

    def allowed(index: int, axis: int) -> list[int]:
        own = compiled(joined("And", [part for part in limits if part.atoms(Indexed) == {SIZE[index, axis]}]))
        shapes: Any = ({index: {axis: size}} for size in _SIZES_TO_TRY)
        found = [trial[index][axis] for trial in shapes if own(trial)]
        return [*found[:3], *found[-2:]]

    def shapes(lengths: Sequence[int]) -> Any:
        found: dict[int, dict[int, int]] = defaultdict(dict)
        for (index, axis), length in zip(sizes, lengths, strict=True):
            found[index][axis] = length
        return found

    with tolerating("A condition has no value for some size, so it is listed.", ArithmeticError):
        mixes = list(product(*(allowed(*position) for position in sizes)))
        return bool(mixes) and all(holds(condition, shapes(lengths)) for lengths in mixes)
    return False


def _is_upper_bound(condition: Condition) -> bool:
    match parts_of(condition):
        case "LtE", Indexed(rank=2), Integer():
            return True
    return False


def is_vacuous(condition: Condition, in_corner: bool = False) -> bool:
    """Whether it only excludes empty inputs or, in a corner, only tells sizes of 1 from the larger ones."""

    def holds_if_all_are(size: int) -> bool:
        positions = map(position_of, condition.atoms(Indexed))
        shapes: Any = {index: defaultdict(lambda: size) if axes else size for index, *axes in positions}
        return holds(condition, shapes)

    at_one, *larger = map(holds_if_all_are, (1, 3, 1 << 20))
    if in_corner:
        return all(larger) or (at_one and not any(larger))
    match parts_of(condition):
        case "Lt", Integer(), total:
            # Sums and products only grow with the sizes, so a lower bound that holds at 1 holds for all.
            return at_one and all(part.name in ("Add", "Mult", "Pow") for part in total.atoms(Function))
    return False
