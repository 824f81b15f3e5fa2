"""What an exporter is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from castplan.metrics.outputs import Metric, compare
from castplan.torchlib.samples import Batch

S = TypeVar("S")


@dataclass(frozen=True)
class Case:
    """One batch as the file takes it, and FP32's outputs for it."""

    batch: Batch
    reference: Any
    metric: Metric
    method: str = "forward"

    def error(self, outputs: Any) -> float:
        """`outputs` may be in any containers, or a flat list, if its leaves are in the reference's order."""
        return compare(self.reference, outputs, self.metric).error


@dataclass(frozen=True)
class Job(Generic[S]):
    source: S
    path: Path  # a draft in a scratch folder, which the exporter may fill as it likes
    device: torch.device  # what the file is for
    cases: Sequence[Case]  # a few that are affordable on slow kernels, the worst first
    first: Case  # the first sample, for a format that fixes sizes
    limit: float  # the tolerance, or inf

    def worst(self, outputs: Sequence[Any]) -> float:
        """The error of one result for each of `cases`."""
        return max(case.error(each) for case, each in zip(self.cases, outputs, strict=True))


@dataclass(frozen=True)
class Written:
    # The file's error, by how it was run ("in ONNX Runtime"). Empty if it could not be, and then a note says so.
    errors: Mapping[str, float]
    notes: Sequence[str] = ()
    companions: Sequence[Path] = ()  # other files in the scratch folder that belong beside it
    hints: Mapping[str, str] = field(default_factory=dict)  # for a key of `errors`, what to add if it is too large
