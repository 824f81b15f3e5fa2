"""Frees the batch sizes and lengths of 1 that tracing set apart.

Code such as `is_causal = length > 1 and mask is None`, and torch's own contiguity checks, leave guards that
part a size of 1 from the rest although one graph serves both. Such a guard is lifted only after two checks:
the graph agrees with the model on a sample of size 1, and a second trace at that size gives the conditions
under which the model's Python takes the same path as it did for that sample. Several sizes of 1 at once
need the first check again, and inherit the conditions of each.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from networkx.utils import UnionFind

from castplan.errors import CastplanError
from castplan.frontends.exported.program import CapturedProgram
from castplan.frontends.sizes import Axis, Sizes, axes_in, holds, shapes_of

_AXES = 2  # batch and length; the height of an image is not worth a trace
_MOST_GROUPS = 4

Inputs = list[Any]
Group = list[Axis]  # axes that change together


@dataclass(frozen=True)
class Model:
    """The Python model, on flat inputs."""

    capture: Callable[[Inputs], CapturedProgram]
    conditions: Callable[[Inputs], tuple[str, ...]]
    runs: Callable[[Inputs], bool]
    agrees: Callable[[CapturedProgram, Inputs], bool]


def widen(program: CapturedProgram, example: Inputs, model: Model) -> tuple[CapturedProgram, Inputs]:
    """If tracing tied a size to the example's 1, capture again with a larger one."""
    wide = _without_ones(program, example, lambda trial: _accepts(program, trial) or model.runs(trial))
    if not _accepts(program, wide):
        with contextlib.suppress(CastplanError):  # then the size stays fixed, and the report lists it
            general = model.capture(wide)
            if model.agrees(general, example):
                _add_corner(general, example, program.interface.sizes.conditions)
                return general, wide
    return program, example


def admit_size_one(program: CapturedProgram, example: Inputs, model: Model) -> None:
    base = _without_ones(program, example, lambda trial: _accepts(program, trial))
    admitted: list[Group] = []
    for axes in _groups(program.interface.sizes, base):
        is_new = not any(set(axes) & set(other) for other in admitted) and len(admitted) < _MOST_GROUPS
        if not is_new or not _accepts(program, _resized(base, axes, 2)):
            continue
        trial = _resized(base, axes, 1)
        if not _accepts(program, trial) and model.agrees(program, trial):
            with contextlib.suppress(CastplanError):  # then the guard stays, and the report lists it
                _add_corner(program, trial, model.conditions(trial))
        if _accepts(program, trial):
            admitted.append(axes)

    regions = [program.interface.sizes.region_of(shapes_of(_resized(base, axes, 1))) for axes in admitted]
    for count in range(2, len(admitted) + 1):
        for chosen in itertools.combinations(range(len(admitted)), count):
            axes = [axis for number in chosen for axis in admitted[number]]
            trial = _resized(base, axes, 1)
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


def _without_ones(program: CapturedProgram, example: Inputs, is_valid: Callable[[Inputs], bool]) -> Inputs:
    wide, size = example, 2
    for axes in sorted(_groups(program.interface.sizes, example), key=len, reverse=True):
        if all(wide[index].shape[axis] == 1 for index, axis in axes) and is_valid(trial := _resized(wide, axes, size)):
            wide, size = trial, size + 1  # distinct sizes, so that nothing broadcasts by luck
    return wide


def _groups(sizes: Sizes, inputs: Inputs) -> list[Group]:
    """Axes that probably change together, the likeliest first: conditions link them, or they look alike."""
    size_of = {
        (index, axis): size
        for index, value in enumerate(inputs)
        if isinstance(value, torch.Tensor)
        for axis, size in enumerate(value.shape)
        if size > 0
    }

    def look_alike(first: Axis, second: Axis) -> bool:
        return size_of[first] == size_of[second] and first[1] == second[1]

    linked, alike = UnionFind(size_of), UnionFind(size_of)
    for condition in sizes.conditions:
        is_equality = re.fullmatch(r"s[\[\]\d]+ == s[\[\]\d]+", condition)
        for pair in itertools.combinations([axis for axis in axes_in(condition) if axis in size_of], 2):
            if is_equality or look_alike(*pair):
                linked.union(*pair)
                alike.union(*pair)
    for pair in itertools.combinations(size_of, 2):
        if look_alike(*pair):
            alike.union(*pair)

    def rank(group: Group) -> tuple[int, int, Group]:
        # Leading sizes that are equal are nearly always one batch size; equal lengths may be chance.
        axis = min(axis for _, axis in group)
        return axis, -len(group) if axis == 0 else len(group), group

    groups = {frozenset(group) for sets in (linked, alike) for group in sets.to_sets()}
    return [group for axis, _, group in sorted(rank(sorted(group)) for group in groups) if axis < _AXES]


def _resized(inputs: Inputs, axes: Group, size: int) -> Inputs:
    resized = list(inputs)
    for index, axis in axes:
        tensor = resized[index]
        resized[index] = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return resized
