"""The report, as frozen data."""

import html
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from castplan.base.files import PathLike, replacing
from castplan.planning.plan import Decision
from castplan.report.details import Details, NotMeasured

_NOT_ASKED = NotMeasured("The page was made with measure=False.")


@dataclass(frozen=True)
class OutputReport:
    name: str
    error: float
    top1_agreement: float | None  # for logits


@dataclass(frozen=True, repr=False)
class Report:
    error: float  # the worst on any batch
    tolerance: float | None
    metric: str
    dtype: str
    target: str
    outputs: tuple[OutputReport, ...]

    batches: int
    verified_on: str  # a device, or "emulated"
    emulated_batches: int
    held_out_batches: int
    held_out_error: float | None

    weight_bytes: int
    fp32_weight_bytes: int
    heavy_flops: int
    lowered_flops: int  # includes the next
    packed_flops: int
    lowered_ops: int
    fp32_ops: tuple[Decision, ...]
    rescaled_ops: tuple[Decision, ...]

    size_limits: tuple[str, ...]
    speedups: Mapping[str, float]  # for native: each candidate's speed over FP32's
    chosen: str | None
    notes: tuple[str, ...]
    details: Details = field(default_factory=Details, compare=False)  # for the HTML page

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
        return as_json_data(data)

    def to_html(self, path: PathLike | None = None, *, title: str | None = None, measure: bool = True) -> str:
        """One self-contained page, which is also written to `path` if that is given.

        The first call runs the FP32 model again, to measure the error along its depth, the error that each pin
        prevents, and `.half()` and autocast. With `measure=False`, or if that model is gone or has changed, the page
        leaves those out and says so.
        """
        from castplan.report.html import render

        page = render(self, title or self.details.title, self.details.measured() if measure else _NOT_ASKED)
        if path is not None:
            with replacing(Path(path)) as draft:
                draft.write_bytes(page.encode())
        return page

    def _repr_html_(self) -> str:
        """For notebooks. A frame keeps the page's styles and script apart from the notebook's."""
        style = "width:100%;height:46rem;border:0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.to_html())}"></iframe>'

    def __repr__(self) -> str:
        from castplan.report.text import render

        return render(self)


def _described(op: Decision) -> dict[str, Any]:
    return {"module": op.key.module, "op": op.key.name, "rule": op.rule, "reason": op.reason, "source": op.source}


def as_json_data(data: Any) -> Any:
    """An infinite error, which JSON cannot hold, becomes the string "inf"."""
    if isinstance(data, dict):
        return {key: as_json_data(value) for key, value in data.items()}
    if isinstance(data, tuple | list):
        return [as_json_data(value) for value in data]
    return "inf" if data == math.inf else data
