"""The measurements of the HTML page. They are made when it is first asked for, so a conversion pays nothing."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from castplan.base.errors import CastplanError
from castplan.base.log import caught
from castplan.base.progress import Progress
from castplan.capture import low_models
from castplan.capture.model import capture, finder_of
from castplan.core.edits import Edits
from castplan.eager.training.step import evaluating
from castplan.inputs.samples import Batch
from castplan.metrics.outputs import Metric
from castplan.process.state import isolated
from castplan.report.ablation import Ablation
from castplan.report.baselines import measure_baselines
from castplan.report.details import Measured, NotMeasured
from castplan.search.backend import Tuned
from castplan.search.judge import Judge
from castplan.search.observe import Observed

_EXTREME_BATCHES = 4  # A search uses as many, so a pin's figure can be compared with its reason.


class _Arguments(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Batch:
        return Batch(args, kwargs)


def title_of(model: object) -> str:
    if isinstance(model, str | os.PathLike):
        return Path(model).name
    return getattr(model, "original_name", None) or type(model).__name__


def measure_later(
    model: Any, dynamic_shapes: Any, metric: Metric, progress: bool | None, judge: Judge, tuned: Tuned
) -> Callable[[], Measured | NotMeasured]:
    """Keeps the worst batch and those with the most extreme values, but does not keep the model alive."""
    observed, numbers = judge.observed, range(len(judge.observed.batches))
    worst = max(numbers, key=lambda number: tuned.verdict.comparisons[number].error)
    extreme = sorted(numbers, key=lambda number: -observed.facts[number].records)[:_EXTREME_BATCHES]
    batches = [observed.program.call(_Arguments(), observed.batches[n])() for n in dict.fromkeys((worst, *extreme))]
    find_model = finder_of(model)
    edits = observed.edits(tuned.plan)
    measure = partial(_measure, find_model, batches, dynamic_shapes, edits, metric, observed.scales, progress)
    return partial(_in_eval_mode, find_model, measure) if tuned.gradients else measure


def _in_eval_mode(
    find_model: Callable[[], Any], measure: Callable[[], Measured | NotMeasured]
) -> Measured | NotMeasured:
    model = find_model()
    with nullcontext() if model is None else evaluating(model):
        return measure()


def _measure(
    find_model: Callable[[], Any],
    batches: Sequence[Batch],
    dynamic_shapes: Any,
    edits: Edits,
    metric: Metric,
    scales: dict[str, float],
    progress: bool | None,
) -> Measured | NotMeasured:
    plan, bars = edits.plan, Progress(progress)
    with isolated():
        try:
            if (model := find_model()) is None:
                return NotMeasured("The FP32 model no longer exists. Keep it in a variable until the page is made.")
            model = low_models.in_fp32(model) if low_models.is_low(model) else model
            with bars.stage("Capturing the model again"):
                captured = capture(model, batches, dynamic_shapes)
        except CastplanError as error:
            caught("The page is made without its measurements.")
            return NotMeasured(f"The FP32 model cannot be captured again. {error}")
        if captured.program.fingerprints != plan.fingerprints:
            return NotMeasured("The FP32 model has changed since it was converted.")
        observed = Observed(captured.program, captured.batches, bars)
        observed.scales = scales  # Those of all the samples, as in the report's own error.
        observed.encoded = edits.encoded
        # These come first, so that their low weights are gone before the plan's are made.
        is_torch = captured.program.is_torch
        baselines = measure_baselines(model, batches, observed, plan.policy.dtype, metric, bars) if is_torch else {}
        ablation = Ablation(observed, plan, metric)
        depth, depth_all_low = ablation.errors_by_op()
        return Measured(
            batches=len(batches),
            emulated_baselines=is_torch and captured.program.device.type == "cpu",
            error=ablation.error_of(plan),
            baselines=baselines,
            depth=depth,
            depth_all_low=depth_all_low,
            prevented=ablation.prevented(bars),
        )
