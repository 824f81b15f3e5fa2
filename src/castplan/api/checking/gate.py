"""`check`, from top to bottom."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from castplan.api.checking.generation import Step, first_step_above
from castplan.api.checking.runs import Runner, Running
from castplan.api.checking.speed import Speed
from castplan.backends.writing.formats import format_of
from castplan.base.characters import one_line
from castplan.base.errors import CastplanError
from castplan.base.generation import FILE_NAMES
from castplan.base.scratch import Scratch, needing_temporary_room
from castplan.capture.huggingface import is_pretrained, label_names
from castplan.core.policy import CUSTOM_METRIC
from castplan.inputs.sources import sources_of
from castplan.metrics.distances import check_enough_rows
from castplan.metrics.outputs import Metric, overall
from castplan.process.state import isolated
from castplan.report.agreement import Agreement
from castplan.report.data import OutputReport
from castplan.report.samples import JudgedSamples, WorstSample
from castplan.report.summary import metric_used, output_reports
from castplan.worker.process import Worker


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
    # The first step of a stream or a generation that is above the tolerance, and the first that prefers another token.
    first_step_above: Step | None = None
    first_other_token: Step | None = None
    samples: int = 0
    agreement: Agreement | None = None
    worst_samples: tuple[WorstSample, ...] = ()


def check(
    path: Path,
    model: Any,
    samples: Iterable[Any],
    tolerance: float,
    metric: Metric,
    *,
    running: Running | None = None,
    timed: bool = False,
    library: Path | None = None,
    shows_samples: bool = False,
) -> Checked:
    """`library` is the folder that has the file's config."""
    format = format_of(path)
    format.require()
    running, sources = running or Running(), sources_of([samples])
    alone = path / FILE_NAMES[format.name].alone if path.is_dir() else path
    file_path = alone if is_pretrained(model) and not model.can_generate() and alone.is_file() else path
    with isolated(), needing_temporary_room(), Worker() as worker, Scratch() as scratch:
        runner = Runner(model, format.name, running, worker)
        if file_path.is_dir():
            runs = runner.on_folder(path, samples, metric)
        else:
            runs = runner.on_file(file_path, samples, metric, library, scratch)
        if not runs.comparisons:
            raise CastplanError(f"No runtime here can run {path}. {' '.join(sorted(runner.notes))}")
        first_overflow = next(filter(None, (session.first_overflow for session in runs.sessions)), None)
        speed = runs.measure_speed() if timed else None
        errors = {how: overall(found) for how, found in runs.comparisons.items()}
        worst = runs.comparisons[max(errors, key=errors.__getitem__)]
        judged = JudgedSamples(worst, sources, runs.mask_of)
        worst_samples = judged.worst_shown(label_names(model), runs.answering) if shows_samples else judged.worst()

    error, reports = max(errors.values()), output_reports(worst)
    if metric == "top1" and error <= tolerance:
        check_enough_rows(sum(comparison.rows for comparison in worst), tolerance)
    return Checked(
        path=str(path),
        format=format.name,
        passed=error <= tolerance,
        error=error,
        tolerance=tolerance,
        metric=metric_used(runs.metric, reports) if isinstance(runs.metric, str) else CUSTOM_METRIC,
        errors=errors,
        batches=len(worst),
        worst_batch=1 + max(range(len(worst)), key=lambda number: worst[number].error),
        outputs=reports,
        first_overflow=first_overflow,
        notes=tuple(sorted(map(one_line, runner.notes | running.kept.notes))),
        speed=speed,
        first_step_above=first_step_above(runs.comparisons, tolerance),
        first_other_token=runs.first_other_token,
        samples=judged.count(),
        agreement=judged.agreement(),
        worst_samples=worst_samples,
    )
