"""What a format's `write` is given, and what it gives back."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from castplan.core.plan import Plan
from castplan.inputs.episodes import Episode, Steps, part_to_time
from castplan.inputs.samples import Batch
from castplan.metrics.outputs import Comparison, Metric, compare
from castplan.process._compat import pytree
from castplan.programs.program import FileSource

S = TypeVar("S")
# Once one input rounds the other way, two runtimes' errors have nothing in common, and a single token's vary widely.
_ROOM_FOR_INTEGERS = 2.5
BATCHES_FOR_SAVING = 4  # A file is verified on so many samples before it takes its name.


@dataclass(frozen=True)
class Case:
    """One batch as the file takes it, and FP32's outputs for it."""

    batch: Batch
    reference: Any
    metric: Metric
    method: str = "forward"
    number: int | None = None  # Which of the samples it is, for a caller that keeps the references itself.
    # For a stream, `batch` is its first step, and this makes all its calls with the function that it is given.
    play: Callable[[Callable[[Batch], Any]], Steps] | None = None
    is_sample: bool = True  # If not, it is a sample at other sizes, and its reference is the converted module's.
    scales: Mapping[str, float] | None = None  # An output that is smaller than its scale is judged against that.
    room: float = 1.0  # Its error is divided by this.
    to_time: Batch | None = None  # A part of it, if that is timed in its place.

    def compare(self, outputs: Any) -> Comparison:
        """`outputs` may be in any containers, or a flat list, if its leaves are in the reference's order."""
        comparison = compare(self.reference, outputs, self.metric, self.scales)
        return replace(comparison, error=comparison.error / self.room)

    def error(self, outputs: Any) -> float:
        return self.compare(outputs).error


def resized_case(batch: Batch, reference: Any, metric: Metric, scales: Mapping[str, float] | None, plan: Plan) -> Case:
    """A made-up input has too few rows to count those whose top class moves, so their divergence is judged."""
    room = _ROOM_FOR_INTEGERS if plan.integer_dtypes else 1.0
    return Case(batch, reference, "kl" if metric == "top1" else metric, is_sample=False, scales=scales, room=room)


def case_for(
    source: FileSource,
    inputs: Any,
    reference: Any,
    metric: Metric,
    number: int | None = None,
    scales: Mapping[str, float] | None = None,
) -> Case | None:
    """None if the file does not hold the method that these inputs are for."""
    is_stream = isinstance(inputs, Episode) and not source.plays_episodes
    if (call := source.call(inputs.first if is_stream else inputs)) is None:
        return None

    def play(run: Callable[[Batch], Any]) -> Steps:
        return inputs.play(lambda step: run((source.call(step) or call)[1]))

    part = source.call(part_to_time(inputs)) if isinstance(inputs, Episode) and not is_stream else None
    case = Case(call[1], reference, metric, call[0], number, play if is_stream else None, scales=scales)
    return replace(case, to_time=part[1]) if part else case


@dataclass(frozen=True)
class Job(Generic[S]):
    source: S
    path: Path  # A draft in a scratch folder, which the format may fill as it likes.
    device: torch.device  # What the file is for.
    cases: Sequence[Case]  # A few samples that are affordable on slow kernels, the worst first.
    first: Case  # The first sample, for a format that fixes sizes.
    plan: Plan
    references: Callable[[int], Any] | None = None  # Gives the reference of a case that has only its number.
    exports: dict[Hashable, Any] = field(default_factory=dict)  # What the format keeps for the jobs of other plans.

    def with_reference(self, case: Case) -> Case:
        is_kept_apart = self.references is not None and case.number is not None and case.reference is None
        return replace(case, reference=self.references(case.number)) if is_kept_apart else case  # type: ignore[misc, arg-type]

    @property
    def limit(self) -> float:
        """The tolerance, or infinity."""
        return self.plan.policy.limit


@dataclass(frozen=True)
class Written:
    """A draft that is written but not yet verified, and what the runtimes need to verify it."""

    cases: Sequence[Case]  # The cases that the file can take. If nothing here can run it, a note says so instead.
    notes: Sequence[str] = ()
    companions: Sequence[Path] = ()  # Other files in the scratch folder that belong beside it.
    operators: Sequence[str] = ()  # The custom operators that must be registered before it is loaded.
    options: Mapping[str, Any] = field(default_factory=dict)  # The options with which a runtime opens it.
    load_options: Mapping[str, Any] = field(default_factory=dict)  # What the stock loader must be given.
    how_to_load: Sequence[str] = ()  # Lines of Python that load the file, whose path is in the variable `path`.
    errors: Mapping[str, float] = field(default_factory=dict)  # By runtime, where it is verified already.
    stand_in: Path | None = None  # The file to verify instead, if the draft is for a device that is not here.
    arranged: Callable[[Batch], Batch] = lambda batch: batch  # It turns a case's batch into the file's own arguments.
    state: Mapping[str, torch.Tensor] = field(default_factory=dict)  # The first values of the state that it is passed.
    # Given FP32's outputs and the file's, this puts back the outputs that the format cannot hold.
    complete: Callable[[Any, Any], Any] = lambda reference, outputs: outputs
    advice: str = (  # What to do if its error is too large.
        "If result.module was changed or moved, convert again; otherwise convert with a tighter tolerance to leave "
        "more room."
    )

    def outputs(self, case: Case, reference: Any, run: Callable[[Batch, str, bool], Any]) -> Any:
        """The file's outputs for a case. `run` takes a batch, a method, and whether the call continues a stream."""
        state, steps = list(self.state.values()), itertools.count()

        def call(batch: Batch) -> Any:
            step, (args, kwargs) = next(steps), self.arranged(batch)
            outputs = run(Batch((*args, *state), kwargs), case.method, step > 0)
            if state:
                leaves = pytree.tree_leaves(outputs)
                outputs, state[:] = leaves[: -len(state)], leaves[-len(state) :]
            return self.complete(reference[step] if case.play else reference, outputs)

        return case.play(call) if case.play else call(case.batch)
