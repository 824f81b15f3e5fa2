"""`convert`, from top to bottom."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from castplan.api.options import DEFAULT_TOLERANCE, policy_from, saved_plan
from castplan.api.saving import Expected, Saved, save
from castplan.base.errors import CastplanError, ToleranceError, figure
from castplan.base.files import PathLike
from castplan.base.progress import Progress
from castplan.frontends.capture import capture
from castplan.metrics.outputs import Metric
from castplan.planning.costs import byte_costs
from castplan.planning.formats import FLOAT16
from castplan.planning.plan import Plan
from castplan.planning.planner import Planner, adopt
from castplan.planning.policy import CUSTOM_METRIC, Policy
from castplan.planning.selectors import select
from castplan.report.details import Details
from castplan.report.explaining import measure_later, title_of
from castplan.report.report import Report
from castplan.report.summary import op_ranges, report_of
from castplan.torchlib.program import Captured, Converted, OpFailure
from castplan.torchlib.selectors import Selectors
from castplan.torchlib.state import isolated
from castplan.tuning.compiling import try_compiling
from castplan.tuning.judge import Judge
from castplan.tuning.native import tune_native
from castplan.tuning.observe import Observed
from castplan.tuning.tune import Tuned, tune, verify

_BATCHES_FOR_SAVING = 4


@dataclass(frozen=True, eq=False)
class Conversion:
    module: nn.Module = field(repr=False)
    plan: Plan
    report: Report = field(repr=False)
    _converted: Converted = field(repr=False)
    _expected: Expected = field(repr=False)

    def save(self, path: PathLike, format: str | None = None, **options: Any) -> Saved:
        """Write the model, reload it in a fresh process and compare it with FP32.

        The format follows from the suffix (.pt2, .pt, .onnx), or is named: "aoti", "tvm". Every format takes
        `device`, to write for another one; "tvm" also takes `cpu`.

        If any step fails, nothing is written and an older file at `path` stays whole. What the file's
        loader needs to know is printed to standard error, and is also in the result's `notes`.
        """
        with isolated():
            saved = save(self._converted, self.plan, self._expected, Path(path), format, options)
        for note in saved.notes:
            print(f"{saved.path}: {note}", file=sys.stderr)
        return saved

    def to_relax(self) -> Any:
        """A `tvm.IRModule` of plain Relax ops with the weights bound, for the first sample's sizes."""
        from castplan.formats.tvm import relax_module

        with isolated():
            source: Any = self._converted.source_for("tvm")
            return relax_module(source, source.call(self._expected.first[0])[1])


def convert(
    model: nn.Module | ExportedProgram | PathLike,
    samples: Any,
    *,
    dtype: torch.dtype | str = "auto",
    tolerance: float | None = DEFAULT_TOLERANCE,
    metric: Metric = "auto",
    keep_fp32: Selectors = (),
    force_low: Selectors = (),
    target: str = "generic",
    io: str = "keep",
    dynamic_shapes: Any = None,
    plan: Plan | PathLike | None = None,
    progress: bool | None = None,
    methods: Mapping[str, Any] | None = None,
    compile: bool = False,
) -> Conversion:
    """Convert an FP32 model to mixed precision, and check it against the original on the samples.

    Args:
        model: An `nn.Module`, an `ExportedProgram`, a `ScriptModule`, or the path of a .pt2 or TorchScript
            file. It is not changed.
        samples: Real inputs: one batch (a tensor, a tuple of arguments or a mapping of keyword arguments),
            or a list or other iterable of batches, which is read once.
        dtype: float16 or bfloat16. "auto" is float16 for `generic`, and the faster one for `native`.
        tolerance: The largest error allowed on any batch. None applies the rules with no search.
        metric: "auto", "l2", "logits", "detections", or a function of (reference outputs, outputs).
        keep_fp32: What must stay FP32: module paths or globs, module classes or instances, or op names.
        force_low: What must be low even if the rules or the numbers say otherwise; the same selectors.
        target: "generic" for plain ATen ops that export, or "native" for this device's fastest kernels.
        io: "keep" for inputs and outputs in their own dtypes, or "low" for low ones wherever the plan is.
        dynamic_shapes: As for `torch.export`. By default every size that the model does not fix is free.
        plan: A saved plan to apply and verify instead of searching.
        progress: Whether to show progress bars; by default only on a terminal.
        methods: For a TorchScript module, samples for its other exported methods, by name.
        compile: For `native`, also try `torch.compile`, and keep it if it is faster. It takes minutes.

    Raises:
        CastplanError: For any bad input. It is a `ToleranceError` if the tolerance cannot be met.
    """
    policy = policy_from(model, dtype, tolerance, metric, keep_fp32, force_low, target, io)
    if plan is not None:
        plan = saved_plan(plan, policy, tolerance)
        policy = plan.policy
    metric = metric if policy.metric == CUSTOM_METRIC else policy.metric
    if compile and policy.target != "native":
        raise CastplanError('compile=True is for target="native". To ship compiled code, save with format="aoti".')
    bars = Progress(progress)

    with isolated():
        with bars.stage("Capturing the model"):
            captured = capture(model, samples, dynamic_shapes, methods)
        program = captured.program
        if plan is None:
            select(program.graph, policy)  # a mistyped selector should fail before the long steps
        observed = Observed(program, captured.batches, bars)
        judge = Judge(observed, metric, slow_kernels=policy.target == "generic" and program.device.type == "cpu")
        tuned = _apply(plan, judge, bars) if plan is not None else _search(policy, judge, bars)
        tuned = try_compiling(tuned, observed, metric, bars) if compile else tuned
        measure = None if methods else measure_later(model, dynamic_shapes, judge, tuned, metric, progress)
        details = Details(title_of(model), op_ranges(program.graph, observed.profile, tuned.plan), measure)
        return _result(captured, judge, tuned, metric, details)


def _search(policy: Policy, judge: Judge, bars: Progress) -> Tuned:
    if policy.target == "native":
        return tune_native(policy, judge, bars)
    program, profile = judge.observed.program, judge.observed.profile
    policy = replace(policy, dtype=FLOAT16.name) if policy.dtype == "auto" else policy
    planner = Planner(program.graph, profile, policy, program.fingerprints, byte_costs(program.graph, profile))
    return tune(planner, judge, bars)


def _apply(saved: Plan, judge: Judge, bars: Progress) -> Tuned:
    program = judge.observed.program
    plan = adopt(saved, program.graph, program.fingerprints)
    again = "Convert without the plan to search again."
    try:
        verdict = verify(plan, judge, bars)
    except OpFailure as failure:
        where = failure.source if failure.op is None else program.graph.ops[failure.op]
        raise CastplanError(f"The plan fails at {where} ({failure}). {again}") from failure
    if verdict.error > plan.policy.limit:
        raise ToleranceError(
            f"The plan's error on these samples is {figure(verdict.error)}, above the tolerance "
            f"{figure(plan.policy.limit)}. {again}"
        )
    same_weights = saved.fingerprints.weights == plan.fingerprints.weights
    note = "The plan was made for other values of the weights. It was verified on these, but its reasons may be old."
    return Tuned(plan, verdict, held_out=(), notes=() if same_weights else (note,))


def _result(captured: Captured, judge: Judge, tuned: Tuned, metric: Metric, details: Details) -> Conversion:
    program, observed, plan = captured.program, judge.observed, tuned.plan
    cheapest = min(range(len(observed.facts)), key=lambda number: observed.facts[number].flops)
    numbers = sorted(judge.affordable(), key=lambda number: -tuned.verdict.comparisons[number].error)
    first, *cases = [
        (observed.batches[n], observed.reference(n)) for n in (0, *(numbers[:_BATCHES_FOR_SAVING] or [cheapest]))
    ]

    converted = program.converted(plan, captured.example, first[1])
    # Nothing is surer to be as fast as the FP32 model than that model, with any fused paths it has.
    is_unchanged = plan.policy.target == "native" and not (plan.lowers_anything or plan.is_device_specific)
    better = tuned.module or (program.original() if is_unchanged else None)
    module = converted.module if better is None else better
    report = report_of(program, observed.profile, tuned, details)
    return Conversion(module, plan, report, converted, Expected(cases, first, metric))
