"""`check`, from top to bottom."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from castplan.api.checking.files import Ran, run_file
from castplan.api.checking.matching import Named, flat_inputs, match_outputs
from castplan.api.checking.reference import reference_for
from castplan.api.checking.speed import Speed, measure_speed
from castplan.base.errors import CastplanError
from castplan.base.log import caught
from castplan.formats.formats import format_of
from castplan.metrics.outputs import compare, named_outputs
from castplan.report.data import OutputReport
from castplan.report.summary import metric_used, output_reports
from castplan.runtimes.session import UnsupportedFileError
from castplan.runtimes.table import runtimes_for
from castplan.runtimes.worker import Worker
from castplan.torchlib.samples import read_batches
from castplan.torchlib.state import isolated


@dataclass(frozen=True)
class Checked:
    path: str
    format: str
    passed: bool
    error: float  # The worst of `errors`.
    tolerance: float
    metric: str
    errors: dict[str, float]  # The error for each way in which the file was run.
    batches: int
    worst_batch: int  # It is counted from 1.
    outputs: tuple[OutputReport, ...]
    first_overflow: str | None  # Only an ONNX file can tell this.
    notes: tuple[str, ...]
    speed: Speed | None  # None unless it was asked for


def check(
    path: Path,
    model: nn.Module | ExportedProgram,
    samples: Iterable[Any],
    tolerance: float,
    metric: str,
    imports: Sequence[str] = (),
    timed: bool = False,
) -> Checked:
    """`imports` are the modules that the worker must import before it can load the file."""
    format = format_of(path)
    format.require()
    device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
    notes: set[str] = set()
    with isolated(), Worker() as worker:
        run_reference = reference_for(model, device, notes)
        references = []
        for number, batch in enumerate(read_batches(samples, device), 1):
            try:
                references.append(run_reference(batch))
                _check_comparable(references[-1].outputs)
            except CastplanError as error:
                raise CastplanError(f"Batch {number} does not fit. {error}") from error
        runs = _run_everywhere(
            path, format.name, worker, imports, [flat_inputs(each.arguments) for each in references], notes
        )
        comparisons = {
            how: [
                compare(*match_outputs(reference.outputs, named_outputs(outputs), notes), metric)
                for reference, outputs in zip(references, ran.outputs, strict=True)
            ]
            for how, ran in runs.items()
        }
        first_overflow = next(filter(None, (ran.session.first_overflow for ran in runs.values())), None)
        speed = measure_speed(model, references[0].call, device, runs) if timed else None

    errors = {how: max(comparison.error for comparison in each) for how, each in comparisons.items()}
    worst = comparisons[max(errors, key=errors.__getitem__)]
    reports = output_reports(worst)
    return Checked(
        path=str(path),
        format=format.name,
        passed=max(errors.values()) <= tolerance,
        error=max(errors.values()),
        tolerance=tolerance,
        metric=metric_used(metric, reports),
        errors=errors,
        batches=len(worst),
        worst_batch=1 + max(range(len(worst)), key=lambda number: worst[number].error),
        outputs=reports,
        first_overflow=first_overflow,
        notes=tuple(sorted(notes)),
        speed=speed,
    )


def _run_everywhere(
    path: Path, format: str, worker: Worker, imports: Sequence[str], batches: Sequence[Named], notes: set[str]
) -> dict[str, Ran]:
    """The file's runs in each runtime of its format, by how it was run."""
    runtimes, runs = runtimes_for(format, path, {}), {}
    if (imports or torch.ops.loaded_libraries) and any(runtime.is_torch for runtime in runtimes):
        worker.register((), imports)  # If this fails and the file needs them, it is loaded here, with a note.
    for runtime in runtimes:
        try:
            runs[runtime.how] = run_file(path, runtime, worker, batches, notes)
        except UnsupportedFileError as error:
            caught("The file is not checked %s", runtime.how)
            notes.add(str(error))
    if not runs:
        raise CastplanError(f"No runtime here can run {path}. {' '.join(sorted(notes))}")
    return runs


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
