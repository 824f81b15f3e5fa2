"""Saving: write a draft, reload it, compare it with FP32, and only then give it its name."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from castplan.errors import CastplanError, ToleranceError, figure
from castplan.exporters import pt2
from castplan.exporters.formats import format_for
from castplan.files import replacing
from castplan.frontends.exported.portable import Source
from castplan.frontends.program import Inputs
from castplan.metrics import Metric, compare
from castplan.planning.plan import PACKED, Plan


@dataclass(frozen=True)
class Saved:
    path: Path
    format: str
    error: float  # of the reloaded file against FP32
    notes: tuple[str, ...]  # what whoever loads the file needs to know

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Expected:
    """Some of the samples, with FP32's outputs for them."""

    batches: Sequence[Inputs]
    outputs: Sequence[Any]
    metric: Metric


def save(source: Source, plan: Plan, expected: Expected, path: Path, format: str | None) -> Saved:
    format = format_for(path, format)
    if any(decision.kernel == PACKED for decision in plan.ops):
        raise CastplanError(
            f'A {format} file cannot hold weights packed for this CPU. Convert with target="generic" to get a '
            "file, or save the plan and pass it to convert() where the model is served."
        )
    with replacing(path) as draft:
        outputs, notes = pt2.write_and_run(source, draft, [source.batch(inputs) for inputs in expected.batches])
        error = max(compare(*pair, expected.metric).error for pair in zip(expected.outputs, outputs, strict=True))
        if error > plan.policy.limit:
            raise ToleranceError(
                f"{path} was not written: reloaded, its error is {figure(error)}, above the tolerance "
                f"{figure(plan.policy.limit)}. If result.module was changed or moved, convert again; "
                "otherwise convert with a tighter tolerance to leave more room."
            )
    return Saved(path, format, error, (*source.flattening(), *notes))
