"""Frees the batch sizes and lengths of 1 that tracing set apart.

Code such as `is_causal = length > 1 and mask is None`, and torch's own contiguity checks, leave guards that
part a size of 1 from the rest although one graph serves both. Such a guard is lifted only after two checks:
the graph agrees with the model on a sample of size 1, and a second trace at that size gives the conditions
under which the model's Python takes the same path as it did for that sample. Several sizes of 1 at once
need the first check again, and inherit the conditions of each.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from castplan.base.errors import CastplanError
from castplan.frontends.exported.program import CapturedProgram
from castplan.torchlib.resizing import Group, Inputs, axis_groups, resized, without_ones
from castplan.torchlib.sizes import Sizes, holds, shapes_of

_MOST_GROUPS = 4


@dataclass(frozen=True)
class Model:
    """The Python model, on flat inputs."""

    capture: Callable[[Inputs], CapturedProgram]
    conditions: Callable[[Inputs], tuple[str, ...]]
    runs: Callable[[Inputs], bool]
    agrees: Callable[[CapturedProgram, Inputs], bool]


def widen(program: CapturedProgram, example: Inputs, model: Model) -> tuple[CapturedProgram, Inputs]:
    """If tracing tied a size to the example's 1, capture again with a larger one."""
    wide = without_ones(program.interface.sizes, example, model.runs)
    if not _accepts(program, wide):
        with contextlib.suppress(CastplanError):  # then the size stays fixed, and the report lists it
            general = model.capture(wide)
            if model.agrees(general, example):
                _add_corner(general, example, program.interface.sizes.conditions)
                return general, wide
    return program, example


def admit_size_one(program: CapturedProgram, example: Inputs, model: Model) -> None:
    base = without_ones(program.interface.sizes, example)
    admitted: list[Group] = []
    for axes in axis_groups(program.interface.sizes, base):
        is_new = not any(set(axes) & set(other) for other in admitted) and len(admitted) < _MOST_GROUPS
        if not is_new or not _accepts(program, resized(base, axes, 2)):
            continue
        trial = resized(base, axes, 1)
        if not _accepts(program, trial) and model.agrees(program, trial):
            with contextlib.suppress(CastplanError):  # then the guard stays, and the report lists it
                _add_corner(program, trial, model.conditions(trial))
        if _accepts(program, trial):
            admitted.append(axes)

    regions = [program.interface.sizes.region_of(shapes_of(resized(base, axes, 1))) for axes in admitted]
    for count in range(2, len(admitted) + 1):
        for chosen in itertools.combinations(range(len(admitted)), count):
            axes = [axis for number in chosen for axis in admitted[number]]
            trial = resized(base, axes, 1)
            if not _accepts(program, trial) and model.agrees(program, trial):
                ones = (f"s[{index}][{axis}] == 1" for index, axis in axes)
                _add_corner(program, trial, itertools.chain(ones, *(regions[number] for number in chosen)))


def _accepts(program: CapturedProgram, inputs: Inputs) -> bool:
    return program.interface.sizes.accept(shapes_of(inputs))


def _add_corner(program: CapturedProgram, inputs: Inputs, conditions: Iterable[str]) -> None:
    sizes, shapes = program.interface.sizes, shapes_of(inputs)
    if not sizes.accept(shapes):
        corner = tuple(part for part in dict.fromkeys((*sizes.conditions, *conditions)) if holds(part, shapes))
        program.interface = replace(program.interface, sizes=Sizes(sizes.conditions, (*sizes.corners, corner)))
