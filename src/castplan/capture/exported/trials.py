"""Runs the model and its graph on made-up inputs, on which either of them may fail."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from castplan.base.errors import CastplanError
from castplan.capture.exported.program import CapturedProgram
from castplan.capture.exported.value_reads import Site
from castplan.capture.exported.vision import traceable_torchvision
from castplan.inputs.resizing import shrunk
from castplan.inputs.samples import Batch
from castplan.inputs.sizes import Sizes
from castplan.metrics.outputs import difference, named_outputs
from castplan.process.probing import probing
from castplan.process.state import SAME
from castplan.programs.program import Inputs, OpFailure

Outcome = dict[str, Any] | None  # A run's results by name, or None if it failed.
WatchedRun = Callable[[Inputs, AbstractContextManager[Any] | None], Outcome]


class Twins(NamedTuple):
    """The user's model and what was captured from it, which should compute the same."""

    model: WatchedRun
    graph: WatchedRun  # A graph that has no Python ignores the watcher.
    sizes: Sizes
    captured_reads: Collection[Site]  # Where capture saw the model read a tensor's values.
    captured_calls: Collection[Site]  # Where it saw the model call torch.


def twins_of(program: CapturedProgram) -> Twins:
    def model(inputs: Inputs, watcher: AbstractContextManager[Any] | None) -> Outcome:
        with traceable_torchvision():  # The trace saw the same stand-ins.
            return outcome_of(program, program.interface.batch_of(inputs), watcher)

    def graph(inputs: Inputs, _: object) -> Outcome:
        return graph_outcome_of(program, inputs)

    return Twins(model, graph, program.interface.sizes, program.traced_reads, program.traced_calls)


def outcome_of(program: CapturedProgram, batch: Batch, watcher: AbstractContextManager[Any] | None = None) -> Outcome:
    """The outcome of the user's own model."""
    with probing(program.device, "The model does not run on a made-up input.", CastplanError):
        return dict(named_outputs(program.run_model(batch, watcher)))
    return None


def graph_outcome_of(program: CapturedProgram, inputs: Inputs) -> Outcome:
    with probing(program.device, "The graph does not run on a made-up input.", OpFailure):
        return dict(named_outputs(program.observe(inputs)))
    return None


def same_outcome(first: Outcome, second: Outcome, limit: float = SAME) -> bool:
    """Whether both runs succeeded, and gave the same results within `limit`."""
    if first is None or second is None or first.keys() != second.keys():
        return False
    return all(
        _same_nans(first[name], second[name]) and difference(first[name], second[name]) <= limit for name in first
    )


def agrees(program: CapturedProgram, inputs: Inputs) -> bool:
    """Whether the graph runs, and gives what the model gives."""
    actual = graph_outcome_of(program, inputs)
    return actual is not None and same_outcome(outcome_of(program, program.interface.batch_of(inputs)), actual)


def for_trials(program: CapturedProgram, example: Inputs) -> list[Any]:
    """Dozens of trials start from the example, so a large one is cut down if the model takes that too."""
    small = shrunk(program.interface.sizes, list(example))
    is_cut = any(new is not old for new, old in zip(small, example, strict=True))
    return small if is_cut and agrees(program, small) else list(example)


def contradicts(program: CapturedProgram, inputs: Inputs) -> bool:
    """Whether the model runs, and the graph does not give the same."""
    expected = outcome_of(program, program.interface.batch_of(inputs))
    return expected is not None and not same_outcome(expected, graph_outcome_of(program, inputs))


def _same_nans(first: Any, second: Any) -> bool:
    are_dense = all(isinstance(output, torch.Tensor) and output.layout == torch.strided for output in (first, second))
    return not are_dense or torch.equal(first.isnan(), second.isnan())
