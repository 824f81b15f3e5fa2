"""What a format's `write` is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from castplan.metrics.outputs import Metric, compare
from castplan.planning.plan import Plan
from castplan.torchlib.samples import Batch

S = TypeVar("S")


@dataclass(frozen=True)
class Case:
    """One batch as the file takes it, and FP32's outputs for it."""

    batch: Batch
    reference: Any
    metric: Metric
    method: str = "forward"
    number: int | None = None  # Which of the samples it is, for a caller that keeps the references itself.

    def error(self, outputs: Any) -> float:
        """`outputs` may be in any containers, or a flat list, if its leaves are in the reference's order."""
        return compare(self.reference, outputs, self.metric).error


@dataclass(frozen=True)
class Job(Generic[S]):
    source: S
    path: Path  # A draft in a scratch folder, which the format may fill as it likes.
    device: torch.device  # What the file is for.
    cases: Sequence[Case]  # A few samples that are affordable on slow kernels, the worst first.
    first: Case  # The first sample, for a format that fixes sizes.
    plan: Plan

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
    stand_in: Path | None = None  # The file to verify instead, if the draft is for a device that is not here.
    # Given FP32's outputs and the file's, this puts back the outputs that the format cannot hold.
    complete: Callable[[Any, Any], Any] = lambda reference, outputs: outputs
    advice: str = (  # What to do if its error is too large.
        "If result.module was changed or moved, convert again; otherwise convert with a tighter tolerance to leave "
        "more room."
    )
