"""Streams as samples: their steps are captured like any batches, and then played in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from castplan.base.errors import CastplanError, did_you_mean
from castplan.capture.episodic import EpisodicProgram
from castplan.capture.selecting import leaves_selected, no_such_output
from castplan.inputs.containers import boxed
from castplan.inputs.episodes import Episode, Steps
from castplan.inputs.interface import by_name
from castplan.inputs.samples import Batch, Stream
from castplan.inputs.spool import Mapped
from castplan.metrics.outputs import difference, named_outputs
from castplan.process._compat import pytree
from castplan.process.probing import probing
from castplan.process.state import SAME
from castplan.programs.program import CallProgram, Captured, Inputs, OpFailure

ZEROS_NOTE = "A carried argument starts as None, for which the model computes what it does for zeros. Pass zeros."


@dataclass(frozen=True)
class Turns(Episode):
    """One stream, as its program takes it."""

    steps: Sequence[Inputs]
    carry: Mapping[int, int]  # For each leaf of the inputs that is carried, the leaf of the outputs that gives it.

    @property
    def first(self) -> Inputs:
        return self.steps[0]

    @property
    def calls(self) -> int:
        return len(self.steps)

    def play(self, call: Callable[[Inputs], Any], quickly: bool = False) -> Steps:
        outputs = Steps()
        for inputs in self.steps:
            result = call(self.after(outputs[-1], inputs) if outputs else inputs)
            # An output may be the state itself, which the next step writes to.
            outputs.append(pytree.tree_map_only(torch.Tensor, torch.clone, boxed(result)))
        return outputs

    def part_to_time(self) -> "Turns":
        return Turns([self.first], {})

    def after(self, outputs: Any, inputs: Inputs) -> Inputs:
        if not self.carry:
            return inputs
        (leaves, structure), given = pytree.tree_flatten(list(inputs)), pytree.tree_leaves(outputs)
        return structure.unflatten(given[self.carry[n]] if n in self.carry else leaf for n, leaf in enumerate(leaves))


def with_first_values(stream: Stream, names: Sequence[str], run: Callable[[Batch], Any], notes: list[str]) -> Stream:
    """Every step gets the first one's value for each carried argument, so that all steps have one form.

    `names` are the arguments that may be given by position, and `run` calls the FP32 model.
    """
    steps: Any = stream.steps
    if not stream.carry:
        return stream
    first = by_name(names, *steps[0])
    for name in stream.carry:
        if name not in first and name not in names:
            known = list(dict.fromkeys([*names, *first]))
            raise CastplanError(
                f'carry names the argument "{name}", which the model does not take.{did_you_mean(str(name), known)} '
                f"Its arguments are: {', '.join(known)}."
            )
    values = {name: first.get(name) for name in stream.carry}

    def filled(step: Batch) -> Batch:
        given = by_name(names, *step) | values
        in_place = names[: len(steps[0].args)]
        return Batch(tuple(given.pop(name) for name in in_place), given) if given.keys() >= set(in_place) else step

    if absent := [name for name, value in values.items() if value is None]:
        outputs = run(steps[0])
        values |= {name: _zeros_for(outputs, stream.carry[name]) for name in absent}
        if difference(outputs, run(filled(steps[0]))) > SAME:
            raise CastplanError(
                f"The first step gives no {', '.join(absent)}, and the model does not start from zeros then. A graph "
                "takes the state as tensors, so give its first value in the first step."
            )
        notes.append(ZEROS_NOTE)
    return Stream(Mapped(filled, steps), stream.carry)


def all_steps(streams: Sequence[Stream]) -> Sequence[Batch]:
    spools: list[Any] = [stream.steps for stream in streams]
    places = [(spool, number) for spool in spools for number in range(len(spool))]
    return Mapped(lambda place: place[0][place[1]], places)


def about_streams(error: CastplanError, streams: Sequence[Stream]) -> CastplanError:
    """The error with its stream and step named. The frontends number the steps of all the streams in one row."""
    if error.batch is None:
        return error
    starts = [0, *accumulate(map(length_of, streams))]
    number = sum(start < error.batch for start in starts[:-1])
    where = f"Batch {error.batch} is step {error.batch - starts[number - 1]} of stream {number}."
    return type(error)(f"{error} {where}", batch=number)


def length_of(stream: Stream) -> int:
    steps: Any = stream.steps
    return len(steps)


def in_order(captured: Captured, streams: Sequence[Stream]) -> Captured:
    """`captured` has the steps of all the streams as its batches."""
    program: Any = captured.program
    episodes: list[Any] = []
    for stream, end in zip(streams, accumulate(map(length_of, streams)), strict=True):
        steps = Mapped(captured.batches.__getitem__, range(end - length_of(stream), end))
        episodes.append(_turns(program, steps, stream.carry or {}))
    return Captured(EpisodicProgram(program), episodes, captured.example, captured.metric)


def _turns(program: CallProgram, steps: Sequence[Inputs], carry: Mapping[str, int | str]) -> Turns:
    if not carry:
        return Turns(steps, {})
    outputs, positions = boxed(program.reference(steps[0])), program.positions(steps[0])
    inputs, given = pytree.tree_leaves(list(steps[0])), pytree.tree_leaves(outputs)
    pairs: dict[int, int] = {}
    for name, selector in carry.items():
        takers, givers = pytree.tree_leaves(positions[name]), carried_leaves(outputs, selector)
        taken, own = [inputs[n] for n in takers], dict(zip(takers, givers, strict=False))
        is_alike = described(taken) == described([given[n] for n in givers])
        if len(takers) != len(givers) or not (is_alike or _runs(program, Turns(steps, own), outputs)):
            raise misfit(name, taken, outputs, selector)
        pairs |= own
    return Turns(steps, pairs)


def misfit(argument: str, taken: Sequence[Any], outputs: Any, selector: int | str) -> CastplanError:
    """`taken` are the leaves of the argument's first value."""
    named = named_outputs(outputs)
    given = described([named[place][1] for place in carried_leaves(outputs, selector)])
    choices = ", ".join(f"{name} is {described([leaf])}" for name, leaf in named if leaf is not None)
    return CastplanError(
        f'carry gives the output {selector!r}, which is {given}, to the argument "{argument}", which is '
        f"{described(taken)}. Choose an output that fits: {choices}."
    )


def _runs(program: CallProgram, turns: Turns, outputs: Any) -> bool:
    """Whether the model takes the carried output. State may change its shape, as a history that grows does."""
    inputs = turns.after(outputs, turns.steps[min(1, turns.calls - 1)])
    with probing(program.device, "The model does not take the carried output.", CastplanError, OpFailure):
        program.admit(inputs)
        program.reference(inputs)
        return True
    return False


def carried_leaves(outputs: Any, selector: int | str) -> list[int]:
    if not (places := leaves_selected(outputs, selector)):
        raise CastplanError(f"carry cannot be used. {no_such_output(selector, [n for n, _ in named_outputs(outputs)])}")
    return places


def _zeros_for(outputs: Any, selector: int | str) -> Any:
    """The smallest part of the outputs that holds all that is selected, with zeros in it."""
    places, part = carried_leaves(outputs, selector), boxed(outputs)
    start = 0
    while not pytree.tree_is_leaf(part) and len(pytree.tree_leaves(part)) > len(places):
        for child in pytree.tree_leaves(part, is_leaf=lambda node, whole=part: node is not whole):  # type: ignore[misc]
            part, size = child, len(pytree.tree_leaves(child))
            if start + size > places[0]:
                break
            start += size
    return pytree.tree_map_only(torch.Tensor, torch.zeros_like, part)


def described(leaves: Sequence[Any]) -> str:
    def one(leaf: Any) -> str:
        if isinstance(leaf, torch.Tensor):
            return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
        return type(leaf).__name__

    return " and ".join(map(one, leaves))
