"""Makes inputs of other batch sizes and lengths from a sample, by repeating or cutting it."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from networkx.utils import UnionFind

from castplan.inputs.conditions import Axis, axes_in
from castplan.inputs.sizes import Sizes, equates_sizes, shapes_of

_AXES = 2  # Only the batch and the length are varied, because each further axis would cost a trace.
_MANY_ELEMENTS = 1 << 20
_SHORTEST_CUT = 8

Inputs = list[Any]
Group = list[Axis]  # Axes that change together.


def without_ones(sizes: Sizes, example: Inputs, also_valid: Callable[[Inputs], bool] = lambda _: False) -> Inputs:
    """Tracing and compiling treat a size of 1 as special, so an example should have as few as possible."""

    def is_valid(trial: Inputs) -> bool:
        return sizes.accept(shapes_of(trial)) or also_valid(trial)

    wide, size = example, 2
    for axes in sorted(axis_groups(sizes, example), key=len, reverse=True):
        if all(wide[index].shape[axis] == 1 for index, axis in axes) and is_valid(trial := resized(wide, axes, size)):
            wide, size = trial, size + 1  # The sizes differ, so that nothing broadcasts by luck.
    return wide


def with_ones(sizes: Sizes, example: Inputs) -> Inputs:
    for axes in axis_groups(sizes, example):
        if sizes.accept(shapes_of(trial := resized(example, axes, 1))):
            example = trial
    return example


def shrunk(sizes: Sizes, example: Inputs) -> Inputs:
    """A large example with its long free axes cut to a quarter or a half. Any other is returned as it is."""
    cut: set[Axis] = set()
    for axes in axis_groups(sizes, example, every_axis=True):
        if sum(value.numel() for value in example if isinstance(value, torch.Tensor)) <= _MANY_ELEMENTS:
            break
        length = min(example[index].shape[axis] for index, axis in axes)
        if length < _SHORTEST_CUT or cut.intersection(axes):
            continue
        trials = (resized(example, axes, length // parts) for parts in (4, 2))
        if trial := next((smaller for smaller in trials if sizes.accept(shapes_of(smaller))), None):
            example = trial
            cut.update(axes)
    return example


def axis_groups(sizes: Sizes, inputs: Inputs, every_axis: bool = False) -> list[Group]:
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
        for pair in itertools.combinations([axis for axis in axes_in(condition) if axis in size_of], 2):
            if equates_sizes(condition) or look_alike(*pair):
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
    return [group for axis, _, group in sorted(rank(sorted(group)) for group in groups) if every_axis or axis < _AXES]


def resized(inputs: Inputs, axes: Group, size: int) -> Inputs:
    result = list(inputs)
    for index, axis in axes:
        tensor = result[index]
        result[index] = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return result
