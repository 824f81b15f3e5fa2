"""What the report says, as frozen data. The text and the HTML page are both made from it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from castplan.core.plan import Decision
from castplan.metrics.gradients import GradientReport
from castplan.report.agreement import Agreement
from castplan.report.details import Details
from castplan.report.samples import WorstSample
from castplan.search.backend import Timing
from castplan.search.frontier import Point


@dataclass(frozen=True)
class OutputReport:
    name: str
    error: float
    top1_agreement: float | None  # It is None unless the output is read as logits.


@dataclass(frozen=True, repr=False)
class ReportData:
    error: float  # The worst on any batch, or for `top1` the share of all the rows.
    tolerance: float | None
    metric: str
    dtype: str
    target: str
    outputs: tuple[OutputReport, ...]

    batches: int
    verified_on: str  # A device, or "emulated".
    emulated_batches: int
    held_out_batches: int
    held_out_error: float | None

    weight_bytes: int
    fp32_weight_bytes: int
    heavy_flops: int
    lowered_flops: int  # These include `packed_flops`.
    packed_flops: int
    lowered_ops: int
    fp32_ops: tuple[Decision, ...]
    rescaled_ops: tuple[Decision, ...]

    size_limits: tuple[str, ...]
    speedups: Mapping[str, float]  # For a timed target, each candidate's speed over FP32's.
    chosen: str | None
    notes: tuple[str, ...]
    details: Details = field(default_factory=Details, compare=False)  # Only the HTML page shows these.
    runtime: str | None = None  # Where `speedups` were measured, if that is not torch.
    # The result's speed in that runtime, over the FP32 model's in torch.
    speedup_over_torch: float | None = None
    cache: str | None = None  # The dtype of the key-value cache, for a model that generates.
    gradients: GradientReport | None = None  # It is given if the model was converted with a loss.
    frontier: tuple[Point, ...] = ()  # What other tolerances would give, from the least error to the most.
    predicted_error: float | None = None  # What the ops' own measurements gave, before the whole was run.
    rows: int | None = None  # For `top1`, how many rows the error is a share of.
    integer_flops: Mapping[str, int] = field(default_factory=dict)  # By scheme. `lowered_flops` includes them.
    integer_ops: tuple[Decision, ...] = ()

    samples: int = 0
    unseen_samples: int = 0  # The samples in the batches that were kept out of the search.
    agreement: Agreement | None = None
    worst_samples: tuple[WorstSample, ...] = ()
    timing: Timing | None = None  # Both are given for a timed target, in its own runtime.
    fp32_timing: Timing | None = None
    processor: str | None = None  # What the times hold for.

    @property
    def lowered_share(self) -> float:
        """The share of heavy FLOPs that run low or on packed weights."""
        return self.lowered_flops / self.heavy_flops if self.heavy_flops else 0.0

    @property
    def weight_ratio(self) -> float:
        return self.weight_bytes / self.fp32_weight_bytes if self.fp32_weight_bytes else 1.0

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data."""
        data = asdict(replace(self, details=Details()))
        del data["details"]
        data |= {"lowered_share": self.lowered_share, "weight_ratio": self.weight_ratio}
        data["fp32_ops"] = [_described(op) for op in self.fp32_ops]
        data["rescaled_ops"] = [_described(op) | {"scales": op.scales} for op in self.rescaled_ops]
        data["integer_ops"] = [_described(op) | {"scheme": op.scheme} for op in self.integer_ops]
        return as_json_data(data)


def _described(op: Decision) -> dict[str, Any]:
    return {"module": op.key.module, "op": op.key.name, "rule": op.rule, "reason": op.reason, "source": op.source}


def as_json_data(data: Any) -> Any:
    """An infinite error, which JSON cannot hold, becomes the string "inf"."""
    if isinstance(data, dict):
        return {key: as_json_data(value) for key, value in data.items()}
    if isinstance(data, tuple | list):
        return [as_json_data(value) for value in data]
    return "inf" if data == math.inf else data
