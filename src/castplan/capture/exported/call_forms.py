"""Finds what the model can tell about its arguments that a graph cannot: their identity and their order.

The graph is traced with separate tensors, in the example's order. Each other form of the same call is tried on the
model, and a form that changes the result is refused from then on.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from castplan.capture.exported.program import CapturedProgram
from castplan.capture.exported.trials import outcome_of, same_outcome
from castplan.inputs.containers import Box
from castplan.inputs.samples import Batch
from castplan.inputs.sizes import shapes_of
from castplan.process._compat import pytree
from castplan.programs.program import Inputs

_LARGEST_GROUP_TRIED_IN_PAIRS = 5


def guard_call_forms(program: CapturedProgram, example: Inputs) -> None:
    interface = program.interface
    distinct = {pair for group in _interchangeable(program, example) for pair in _told_apart(program, example, group)}
    ordered = [
        name for name, structure in interface.arguments.items() if structure and _reads_order(program, example, name)
    ]
    keywords = _extra_keywords(program)
    program.interface = replace(
        interface,
        distinct=tuple(sorted(distinct)),
        ordered=frozenset(ordered),
        keyword_order=keywords if _reads_keyword_order(program, example, keywords) else (),
    )


def _interchangeable(program: CapturedProgram, example: Inputs) -> list[list[int]]:
    """The groups of flat inputs for which a caller could pass one and the same tensor."""

    def could_be_one(first: int, second: int) -> bool:
        one, other = program.interface.slots[first], program.interface.slots[second]
        return (one.dtype, one.rank) == (other.dtype, other.rank) and any(_shared(program, example, [first, second]))

    groups: list[list[int]] = []
    for index, value in enumerate(example):
        if isinstance(value, torch.Tensor):
            group = next((known for known in groups if could_be_one(known[0], index)), None)
            if group is None:
                groups.append([index])
            else:
                group.append(index)
    return [group for group in groups if len(group) > 1]


def _shared(program: CapturedProgram, example: Inputs, members: Sequence[int]) -> Iterator[Inputs]:
    """The example with one member's tensor in the place of all of them, in each way that the graph accepts."""
    for donor in members:
        inputs = [example[donor] if index in members else value for index, value in enumerate(example)]
        if program.interface.sizes.accept(shapes_of(inputs)):
            yield inputs


def _told_apart(program: CapturedProgram, example: Inputs, group: Sequence[int]) -> list[tuple[int, int]]:
    def differs(members: Sequence[int]) -> bool:
        for inputs in itertools.islice(_shared(program, example, members), _LARGEST_GROUP_TRIED_IN_PAIRS):
            batch = program.interface.batch_of(inputs)
            if (together := outcome_of(program, batch)) is not None:
                return not same_outcome(together, outcome_of(program, batch.map(torch.clone)))
        return False

    pairs = list(itertools.combinations(group, 2))
    if len(group) <= _LARGEST_GROUP_TRIED_IN_PAIRS and (found := list(filter(differs, pairs))):
        return found
    return pairs if len(group) > 2 and differs(group) else []


def _reads_order(program: CapturedProgram, example: Inputs, name: str) -> bool:
    interface = program.interface
    arguments = interface.by_argument(example)

    def with_argument(value: Any) -> Batch:
        return interface.as_batch(arguments | {name: value})

    others = [_reordered(arguments[name], reverse) for reverse in (True, False)]
    forms = {repr(pytree.tree_structure(other)): other for other in others}
    forms.pop(repr(pytree.tree_structure(arguments[name])), None)
    return _any_differs(program, with_argument(arguments[name]), list(map(with_argument, forms.values())))


def _reordered(tree: Any, reverse: bool) -> Any:
    """Each mapping's keys are reversed, or else rotated, which moves the middle one too."""

    def is_mapping(node: Any) -> bool:
        return isinstance(node, dict) and not hasattr(node, "__dataclass_fields__")

    def reorder(node: Any) -> Any:
        if not is_mapping(node):
            return node
        result = Box(node.kind) if isinstance(node, Box) else node.copy()
        result.clear()
        result.update((key, _reordered(node[key], reverse)) for key in _other_order(list(node), reverse))
        return result

    return pytree.tree_map(reorder, tree, is_leaf=is_mapping)


def _other_order(keys: list[Any], reverse: bool) -> list[Any]:
    return keys[::-1] if reverse else keys[1:] + keys[:1]


def _extra_keywords(program: CapturedProgram) -> tuple[str, ...]:
    """The names of the arguments that land in `**kwargs`, which keeps the caller's order."""
    interface = program.interface
    named = {*interface.signature.parameters, *interface.positional}
    return tuple(name for name in interface.arguments if name not in named)


def _reads_keyword_order(program: CapturedProgram, example: Inputs, keywords: tuple[str, ...]) -> bool:
    batch = program.interface.batch_of(example)
    named = {name: value for name, value in batch.kwargs.items() if name not in keywords}
    orders = {tuple(_other_order(list(keywords), reverse)) for reverse in (True, False)} - {keywords}
    others = [Batch(batch.args, named | {name: batch.kwargs[name] for name in order}) for order in orders]
    return _any_differs(program, batch, others)


def _any_differs(program: CapturedProgram, usual: Batch, others: Sequence[Batch]) -> bool:
    expected = outcome_of(program, usual) if others else None
    return not all(same_outcome(expected, outcome_of(program, batch)) for batch in others)
