"""Frees the batch sizes and lengths of 1 that tracing set apart.

Code such as `is_causal = length > 1 and mask is None`, and torch's own contiguity checks, leave guards that
part a size of 1 from the rest although one graph serves both. Such a guard is lifted only after two checks:
the graph agrees with the model on a sample of size 1, and a second trace at that size gives the conditions
under which the model's Python takes the same path as it did for that sample.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from networkx.utils import UnionFind

from castplan.errors import CastplanError
from castplan.frontends.exported.program import CapturedProgram
from castplan.frontends.sizes import Axis, Sizes, axes_in, holds, shapes_of

_MOST_TRACES = 3  # enough for two sizes, each alone and both together
_AXES = 2  # batch and length; the height of an image is not worth a trace

Inputs = list[Any]


@dataclass(frozen=True)
class Model:
    """The Python model, on flat inputs."""

    capture: Callable[[Inputs], CapturedProgram]
    conditions: Callable[[Inputs], tuple[str, ...]]
    runs: Callable[[Inputs], bool]
    agrees: Callable[[CapturedProgram, Inputs], bool]


def widened(program: CapturedProgram, example: Inputs, model: Model) -> tuple[CapturedProgram, Inputs]:
    """If tracing tied a size to the example's 1, capture again with a larger one."""
    wide, size = example, 2
    for axes in _groups(program.interface.sizes, example):
        if all(wide[index].shape[axis] == 1 for index, axis in axes):
            trial = _resized(wide, axes, size)
            if not program.interface.sizes.accept(shapes_of(_resized(example, axes, 5))) and model.runs(trial):
                wide, size = trial, size + 1  # distinct sizes, so that nothing broadcasts by luck
    if wide is example:
        return program, example
    try:
        general = model.capture(wide)
    except CastplanError:
        return program, example
    if not model.agrees(general, example):
        return program, example
    _add_corner(general, example, program.interface.sizes.conditions)
    return general, wide


def admit_size_one(program: CapturedProgram, example: Inputs, model: Model) -> None:
    groups = list(_groups(program.interface.sizes, example))
    pending, traces = [example], 0
    while pending and traces < _MOST_TRACES:
        base = pending.pop(0)
        for axes in groups:
            sizes, trial = program.interface.sizes, _resized(base, axes, 1)
            only_one_is_refused = not sizes.accept(shapes_of(trial)) and sizes.accept(
                shapes_of(_resized(base, axes, 2))
            )
            if only_one_is_refused and traces < _MOST_TRACES and model.agrees(program, trial):
                traces += 1
                try:
                    _add_corner(program, trial, model.conditions(trial))
                except CastplanError:
                    continue  # the guard stays, and the report lists it
                pending.append(trial)


def _add_corner(program: CapturedProgram, inputs: Inputs, conditions: tuple[str, ...]) -> None:
    sizes, shapes = program.interface.sizes, shapes_of(inputs)
    kept = [condition for condition in sizes.conditions if holds(condition, shapes)]
    lifted = [axis for condition in sizes.conditions if condition not in kept for axis in axes_in(condition)]
    ones = [f"s[{index}][{axis}] == 1" for index, axis in lifted if shapes[index][axis] == 1]
    if len(kept) < len(sizes.conditions):
        corner = tuple(dict.fromkeys((*ones, *kept, *conditions)))
        program.interface = replace(program.interface, sizes=Sizes(sizes.conditions, (*sizes.corners, corner)))


def _groups(sizes: Sizes, inputs: Inputs) -> Iterator[list[Axis]]:
    """Axes that probably change together: those that conditions link, then all that merely look alike."""
    size_of = {
        (index, axis): size
        for index, value in enumerate(inputs)
        if isinstance(value, torch.Tensor)
        for axis, size in enumerate(value.shape)
    }
    linked, alike = UnionFind(size_of), UnionFind(size_of)
    for condition in sizes.conditions:
        axes = axes_in(condition)
        is_equality = re.fullmatch(r"s[\[\]\d]+ == s[\[\]\d]+", condition)
        for first in axes:
            same = [
                other for other in axes if size_of[other] == size_of[first] and (is_equality or other[1] == first[1])
            ]
            linked.union(*same)
            alike.union(*same)
    for first, size in size_of.items():
        alike.union(*(other for other in size_of if size_of[other] == size and other[1] == first[1]))

    groups = [sorted(group) for sets in (linked, alike) for group in sorted(sets.to_sets(), key=min)]
    for number, group in enumerate(groups):
        if group not in groups[:number] and size_of[group[0]] > 0 and any(axis < _AXES for _, axis in group):
            yield group


def _resized(inputs: Inputs, axes: list[Axis], size: int) -> Inputs:
    resized = list(inputs)
    for index, axis in axes:
        tensor = resized[index]
        resized[index] = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return resized
