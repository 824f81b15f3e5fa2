"""`check`, from top to bottom."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from castplan.api.checking.files import format_of, run_file
from castplan.api.checking.matching import flat_inputs, match_outputs
from castplan.api.checking.reference import reference_for
from castplan.base.errors import CastplanError
from castplan.metrics.outputs import compare, named_outputs
from castplan.report.data import OutputReport
from castplan.report.summary import metric_used, output_reports
from castplan.torchlib.samples import read_batches
from castplan.torchlib.state import isolated


@dataclass(frozen=True)
class Checked:
    path: str
    format: str
    passed: bool
    error: float  # the worst of `errors`
    tolerance: float
    metric: str
    errors: dict[str, float]  # by how the file was run
    batches: int
    worst_batch: int  # counted from 1
    outputs: tuple[OutputReport, ...]
    first_overflow: str | None  # for ONNX
    notes: tuple[str, ...]


def check(
    path: Path, model: nn.Module | ExportedProgram, samples: Iterable[Any], tolerance: float, metric: str
) -> Checked:
    format = format_of(path)
    device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
    notes: set[str] = set()
    with isolated():
        run_reference = reference_for(model, device, notes)
        inputs, references = [], []
        for number, batch in enumerate(read_batches(samples, device), 1):
            try:
                arguments, outputs = run_reference(batch)
                _check_comparable(outputs)
            except CastplanError as error:
                raise CastplanError(f"Batch {number} does not fit. {error}") from error
            inputs.append(flat_inputs(arguments))
            references.append(outputs)
        runs = run_file(path, format, inputs, notes)
        comparisons = {
            how: [compare(*match_outputs(*pair, notes), metric) for pair in zip(references, each, strict=True)]
            for how, each in runs.outputs.items()
        }

    errors = {how: max(comparison.error for comparison in each) for how, each in comparisons.items()}
    worst = comparisons[max(errors, key=errors.__getitem__)]
    reports = output_reports(worst)
    return Checked(
        path=str(path),
        format=format,
        passed=max(errors.values()) <= tolerance,
        error=max(errors.values()),
        tolerance=tolerance,
        metric=metric_used(metric, reports),
        errors=errors,
        batches=len(worst),
        worst_batch=1 + max(range(len(worst)), key=lambda number: worst[number].error),
        outputs=reports,
        first_overflow=runs.first_overflow,
        notes=tuple(sorted(notes)),
    )


def _check_comparable(outputs: Any) -> None:
    tensors = [(name, leaf) for name, leaf in named_outputs(outputs) if isinstance(leaf, torch.Tensor)]
    if not tensors:
        raise CastplanError("The FP32 model gives no tensor to check against. Return tensors, in plain containers.")
    for name, tensor in tensors:
        if tensor.isnan().any():
            raise CastplanError(
                f"The FP32 model itself gives NaN in {name}, so there is nothing to check against. Fix that batch or "
                "the model."
            )
