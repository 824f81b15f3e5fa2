"""Guards the sizes of 0 and 1 that tracing let through without a look.

Tracing takes every size for positive, so `if x.numel() == 0` leaves no guard. Nor does `squeeze()` for a size of 1.
"""

from collections.abc import Iterable
from dataclasses import replace

from sympy import Integer

from castplan.capture.exported.program import CapturedProgram
from castplan.capture.exported.trials import agrees, contradicts
from castplan.inputs.conditions import SIZE, Axis, operation
from castplan.inputs.resizing import axis_groups, resized
from castplan.inputs.sizes import Sizes, shapes_of
from castplan.programs.program import Inputs


def guard_ones(program: CapturedProgram, example: Inputs) -> None:
    inputs = list(example)
    for axes in sorted(axis_groups(program.interface.sizes, inputs, every_axis=True), key=len):
        trial = resized(inputs, axes, 1)
        is_new = shapes_of(trial) != shapes_of(inputs) and program.interface.sizes.accept(shapes_of(trial))
        if is_new and contradicts(program, trial):
            _require_more_than(1, program, [(index, axis) for index, axis in axes if inputs[index].shape[axis] > 1])


def guard_zeros(program: CapturedProgram, example: Inputs, may_try: bool) -> None:
    """A free size may be 0 only if the graph was seen to agree with the model there."""
    sizes, inputs = program.interface.sizes, list(example)
    proven: set[Axis] = set()
    refuted: set[Axis] = set()
    groups = sorted(axis_groups(sizes, inputs, every_axis=True), key=len)
    for axes in groups if may_try else ():
        trial = resized(inputs, axes, 0)
        if refuted.isdisjoint(axes) and sizes.accept(shapes_of(trial)):
            (proven if agrees(program, trial) else refuted).update(axes)
    unproven = {axis for axes in groups for axis in axes} - (proven - refuted)
    _require_more_than(0, program, sorted(unproven - sizes.determined_axes()))


def _require_more_than(size: int, program: CapturedProgram, axes: Iterable[Axis]) -> None:
    bounds = [operation("Lt", Integer(size), SIZE[axis]) for axis in axes]
    conditions, *corners = (dict.fromkeys((*region, *bounds)) for region in program.interface.sizes.regions)
    program.interface = replace(program.interface, sizes=Sizes(conditions, corners))
