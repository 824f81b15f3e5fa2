"""Frees the batch sizes and lengths of 1 that tracing set apart.

Code such as `is_causal = length > 1 and mask is None`, and torch's own contiguity checks, leave guards that
part a size of 1 from the rest although one graph serves both. Such a guard is lifted only after two checks:
the graph agrees with the model on a sample of size 1, and a second trace at that size gives the conditions
under which the model's Python takes the same path as it did for that sample. Several sizes of 1 at once
need the first check again, and inherit the conditions of each.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from castplan.base.errors import CastplanError
from castplan.base.log import log, tolerating
from castplan.capture.exported.program import CapturedProgram
from castplan.capture.exported.trials import agrees
from castplan.inputs.conditions import SIZE, Condition, holds, operation
from castplan.inputs.resizing import Group, Inputs, axis_groups, resized, without_ones
from castplan.inputs.sizes import Region, Sizes, shapes_of

_MOST_GROUPS = 4


@dataclass(frozen=True)
class Model:
    """What this file asks of the Python model. Each function takes flat inputs."""

    capture: Callable[[Inputs], CapturedProgram]
    conditions: Callable[[Inputs], Region]
    runs: Callable[[Inputs], bool]


def widen(program: CapturedProgram, example: Inputs, model: Model) -> tuple[CapturedProgram, Inputs]:
    """If tracing tied a size to the example's 1, capture again with a larger one."""
    wide = without_ones(program.interface.sizes, example, model.runs)
    if not _accepts(program, wide):
        log.info("Tracing fixed a size of 1, so capturing again with the sizes %s.", shapes_of(wide))
        with tolerating("The size stays fixed at 1, and the report lists it.", CastplanError):
            general = model.capture(wide)
            if agrees(general, example):
                _add_corner(general, example, program.interface.sizes.conditions)
                return general, wide
    return program, example


def admit_size_one(program: CapturedProgram, example: Inputs, model: Model, every_axis: bool) -> None:
    """Without `every_axis`, only the batch and the length are tried."""
    base = without_ones(program.interface.sizes, example)
    admitted: list[Group] = []
    for axes in axis_groups(program.interface.sizes, base, every_axis):
        is_new = not any(set(axes) & set(other) for other in admitted) and len(admitted) < _MOST_GROUPS
        if not is_new or not _accepts(program, resized(base, axes, 2)):
            continue
        trial = resized(base, axes, 1)
        if not _accepts(program, trial) and agrees(program, trial):
            log.info("Tracing again for the conditions that hold with the sizes %s.", shapes_of(trial))
            with tolerating("This size of 1 stays refused, and the report lists that.", CastplanError):
                _add_corner(program, trial, model.conditions(trial))
        if _accepts(program, trial):
            admitted.append(axes)

    # Each mix of several sizes of 1 is checked against the model, and takes over the conditions of its members.
    regions = [program.interface.sizes.region_of(shapes_of(resized(base, axes, 1))) for axes in admitted]
    for count in range(2, len(admitted) + 1):
        for chosen in itertools.combinations(range(len(admitted)), count):
            axes = [axis for number in chosen for axis in admitted[number]]
            trial = resized(base, axes, 1)
            if not _accepts(program, trial) and agrees(program, trial):
                ones = (operation("Eq", SIZE[index, axis], 1) for index, axis in axes)
                _add_corner(program, trial, itertools.chain(ones, *(regions[number] for number in chosen)))


def _accepts(program: CapturedProgram, inputs: Inputs) -> bool:
    return program.interface.sizes.accept(shapes_of(inputs))


def _add_corner(program: CapturedProgram, inputs: Inputs, conditions: Iterable[Condition]) -> None:
    sizes, shapes = program.interface.sizes, shapes_of(inputs)
    if not sizes.accept(shapes):
        log.info("The graph also holds for the sizes %s.", shapes)
        corner = tuple(part for part in dict.fromkeys((*sizes.conditions, *conditions)) if holds(part, shapes))
        program.interface = replace(program.interface, sizes=Sizes(sizes.conditions, (*sizes.corners, corner)))
