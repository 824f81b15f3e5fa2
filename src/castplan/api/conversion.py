"""`convert`, from top to bottom."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.export import ExportedProgram

from castplan.api.again import Again
from castplan.api.options import (
    DEFAULT_GRADIENT_TOLERANCE,
    DEFAULT_TOLERANCE,
    check_onnx_target,
    check_training,
    is_for_generation,
    policy_from,
    saved_plan,
)
from castplan.api.saving import Expected, Saved, save
from castplan.base.characters import one_line
from castplan.base.errors import CastplanError, ToleranceError, figure
from castplan.base.files import PathLike
from castplan.base.log import caught, log
from castplan.base.progress import Progress
from castplan.base.scratch import needing_temporary_room
from castplan.eager.serving import apply
from castplan.eager.training.step import Loss, evaluating
from castplan.formats.formats import FORMATS
from castplan.formats.job import case_for
from castplan.frontends.capture import capture, finder_of
from castplan.frontends.generation.capture import capture_generation
from castplan.frontends.generation.program import GenerationProgram
from castplan.frontends.generation.prompts import read_prompts
from castplan.frontends.onnx_file import onnx_file_for, with_arrays_read
from castplan.frontends.selecting import Selector
from castplan.metrics.outputs import Metric
from castplan.planning.edits import edits
from castplan.planning.plan import Plan
from castplan.planning.policy import CUSTOM_METRIC
from castplan.planning.selectors import select
from castplan.report.details import Details
from castplan.report.explaining import measure_later, title_of
from castplan.report.report import Report
from castplan.report.summary import op_ranges, report_of
from castplan.torchlib.program import Captured, Converted
from castplan.torchlib.samples import read_samples
from castplan.torchlib.selectors import Selectors
from castplan.torchlib.state import isolated
from castplan.torchlib.timing import Clock
from castplan.torchlib.weights import writes_to
from castplan.tuning.compiling import try_compiling
from castplan.tuning.gradients import GradientJudge
from castplan.tuning.judge import Judge
from castplan.tuning.objectives import output_error
from castplan.tuning.observe import Observed
from castplan.tuning.search import Bench, Tuned
from castplan.tuning.targets import check_saved, tuner_for
from castplan.tuning.training import tune_gradients

_BATCHES_FOR_SAVING = 4
_TIGHTER = (0.5, 0.25)  # The shares of the tolerance that a repeated search aims at.

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Conversion:
    module: nn.Module = field(repr=False)
    plan: Plan
    report: Report = field(repr=False)
    _converted: Converted = field(repr=False)
    _expected: Expected = field(repr=False)
    _again: Again | None = field(default=None, repr=False)

    def save(self, path: PathLike, format: str | None = None, *, method: str | None = None, **options: Any) -> Saved:
        """Write the model, reload it in a fresh process and compare it with FP32.

        The format follows from the suffix (.pt2, .pt, .onnx, .xml), or is named: "aoti", "tvm". Every format takes
        `device`, to write for another one; "tvm" also takes `cpu` and `fixed_sizes`.
        A file holds one method, which is `forward` unless
        `method` names another. A model that generates is saved as a folder, in the format "onnx", "openvino" or "aoti".

        If a generic result misses the tolerance in the format's runtime, the search is repeated with more room, and
        the file follows the new plan, which is the result's `plan`. That needs the FP32 model to be still alive.

        If any step fails, nothing is written and an older file at `path` stays whole. What the file's
        loader needs to know is printed to standard error, and is also in the result's `notes`.
        """
        return with_room_to_save(self, lambda result: result.save_as_planned(path, format, method=method, **options))[1]

    def save_as_planned(
        self, path: PathLike, format: str | None = None, *, method: str | None = None, **options: Any
    ) -> Saved:
        """Like `save`, but a file that misses the tolerance is an error at once."""
        with isolated():
            saved = save(self._converted, self.plan, self._expected, Path(path), format, method, options)
        for note in saved.notes:
            print(one_line(f"{saved.path}: {note}"), file=sys.stderr)
        if saved.how_to_load:
            lines = (f"{saved.path}: Load it with:", *saved.how_to_load)
            print("\n    ".join(map(one_line, lines)), file=sys.stderr)
        return saved

    def to_relax(self) -> Any:
        """A `tvm.IRModule` of plain Relax ops with the weights bound, for the first sample's sizes."""
        from castplan.formats.tvm import relax_module

        with isolated():
            source: Any = self._converted.source_for("tvm")
            cases = (case_for(source, *pair, self._expected.metric) for pair in self._expected.firsts)
            return relax_module(source, next(filter(None, cases)).batch)


def with_room_to_save(result: Conversion, save_files: Callable[[Conversion], T]) -> tuple[Conversion, T]:
    """Each runtime rounds in its own way, so a plan that passes in torch with little room can miss in a file."""
    tolerance = result.plan.policy.limit
    for share in _TIGHTER:
        try:
            return result, save_files(result)
        except ToleranceError as miss:
            caught("A file missed the tolerance.")
            search = result._again.search_for(result._converted.module) if result._again else None
            if search is None:
                raise
            aim = figure(share * tolerance)
            print(f"{miss}\nSearching again, for a tolerance of {aim}.", file=sys.stderr)
            try:
                tighter = search(tolerance=share * tolerance)
            except ToleranceError:
                raise miss from None
            if tighter.plan.fingerprints != result.plan.fingerprints:
                raise CastplanError(f"{miss} The FP32 model has changed since it was converted.") from None
        note = f"A file missed the tolerance in its own runtime, so the search was repeated for {aim}."
        plan = replace(tighter.plan, policy=replace(tighter.plan.policy, tolerance=tolerance))
        report = replace(tighter.report, tolerance=tolerance, notes=(*tighter.report.notes, note))
        result = replace(tighter, plan=plan, report=report)
    return result, save_files(result)


@needing_temporary_room()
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
    outputs: Selector | Sequence[Selector] | None = None,
    task: str | None = None,
    loss: Loss | None = None,
    gradient_tolerance: float | None = DEFAULT_GRADIENT_TOLERANCE,
    cpu: str | None = None,
) -> Conversion:
    """Convert an FP32 model to mixed precision, and check it against the original on the samples.

    Args:
        model: An `nn.Module`, an `ExportedProgram`, a `ScriptModule`, or the path of a .pt2, TorchScript
            or ONNX file. It is not changed.
        samples: Real inputs: one batch (a tensor, a tuple of arguments or a mapping of keyword arguments),
            or a list or other iterable of batches, which is read once. For a model with state, a `Stream` or a list
            of them. None if only `methods` are to be converted.
        dtype: float16 or bfloat16. "auto" is float16 for `generic`, and the faster one for any other target.
        tolerance: The largest error allowed on any batch. None applies the rules with no search.
        metric: "auto", "l2", "logits", "detections", "spectral", or a function of (reference outputs, outputs).
        keep_fp32: What must stay FP32: module paths or globs, module classes or instances, or op names.
        force_low: What must be low even if the rules or the numbers say otherwise; the same selectors.
        target: "generic" for the smallest model, which saves in every format. Or the fastest that is measured here
            in one runtime: "native" for torch, "aoti", "onnxruntime", "openvino" or "tvm".
        io: "keep" for inputs and outputs in their own dtypes, or "low" for low ones wherever the plan is.
        dynamic_shapes: As for `torch.export`. By default every size that the model does not fix is free.
        plan: A saved plan to apply and verify instead of searching.
        progress: Whether to show progress bars; by default only on a terminal.
        methods: Samples for the model's other methods, by name. They share their weights and one plan.
        compile: For `native`, also try `torch.compile`, and keep it if it is faster. It takes minutes.
        outputs: The outputs to keep, by name, glob or index. What feeds only the others is dropped.
        task: "generate" for a transformers model that is to generate with a key-value cache. The samples are prompts.
        loss: For a plan to train with: a function from the outputs to a scalar. The gradients are then judged too.
        gradient_tolerance: The largest relative error of any weight's gradient. None measures, and pins nothing.
        cpu: For "tvm" and "onnxruntime", the ARM CPU to plan for in place of this machine, such as "graviton3".

    Raises:
        CastplanError: For any bad input. It is a `ToleranceError` if the tolerance cannot be met.
    """
    policy = policy_from(model, dtype, tolerance, metric, keep_fp32, force_low, target, io, cpu)
    if plan is not None:
        plan = saved_plan(plan, policy, tolerance)
        policy = plan.policy
    generates = is_for_generation(
        task, plan, methods=methods, outputs=outputs, dynamic_shapes=dynamic_shapes, io=None if io == "keep" else io
    )
    metric = metric if policy.metric == CUSTOM_METRIC else policy.metric
    check_training(model, policy, loss, gradient_tolerance, methods=methods, outputs=outputs, task=generates or None)
    if compile and not policy.goal.has_kernels:
        raise CastplanError('compile=True is for target="native". To ship compiled code, save with format="aoti".')
    if policy.goal.format and plan is None:
        FORMATS[policy.goal.format].require()
    bars = Progress(progress)

    if onnx_file := onnx_file_for(model):
        check_onnx_target(policy)
        model, samples = onnx_file, with_arrays_read(samples)

    with isolated(), ExitStack() as modes:
        may_search_again = plan is None and not policy.goal.is_timed
        gradients = None
        if loss and isinstance(model, nn.Module):
            samples = read_samples(samples)
            gradients = GradientJudge(model, samples, loss)
            modes.enter_context(evaluating(model))  # The graph is the model as it will be served.
        if generates:
            samples = read_prompts(model, samples)
        elif may_search_again:
            methods = {name: read_samples(each) for name, each in (methods or {}).items()}
            samples = None if samples is None and methods else read_samples(samples)
        with bars.stage("Capturing the model"):
            captured = (
                capture_generation(model, samples)
                if generates
                else capture(model, samples, dynamic_shapes, methods, outputs)
            )
        program = captured.program
        if captured.metric and metric == "auto":
            metric, note = captured.metric
            policy = replace(policy, metric=metric)
            program.notes.append(note)
        log.info("Captured %d ops in %s, on %s.", len(program.graph.ops), ", ".join(program.entries), program.device)
        if plan is None:
            select(program.graph, policy)  # A mistyped selector should fail before the long steps.
        observed = Observed(program, captured.batches, bars)
        slow_kernels = not policy.goal.has_kernels and program.device.type == "cpu" and program.is_torch
        judge = Judge(observed, partial(output_error, observed, metric), slow_kernels)
        bench = Bench(judge, Clock(program.device), bars, metric, captured.example)
        tuned = tuner_for(policy)(policy, bench) if plan is None else check_saved(plan, bench)
        if gradients:
            tuned = tune_gradients(tuned, bench, gradients, gradient_tolerance, may_pin=plan is None)
        tuned = try_compiling(tuned, bench) if compile else tuned
        is_one_call = not (methods or observed.has_episodes) and outputs is None
        measure = measure_later(model, dynamic_shapes, judge, tuned, metric, progress) if is_one_call else None
        details = Details(title_of(model), op_ranges(program.graph, observed.profile, tuned.plan), measure)
        result = _result(captured, judge, tuned, metric, details)
    if not may_search_again:
        return result
    options = {"dtype": dtype, "metric": metric, "io": io, "dynamic_shapes": dynamic_shapes, "progress": progress}
    options |= {"methods": methods, "outputs": outputs, "task": task}
    options |= {"loss": loss, "gradient_tolerance": gradient_tolerance}
    options["metric"] = "auto" if captured.metric and captured.metric[1] in program.notes else metric
    search = partial(convert, samples=samples, keep_fp32=policy.keep_fp32, force_low=policy.force_low, **options)
    return replace(result, _again=Again(finder_of(model), search, writes_to(result._converted.module)))


def _result(captured: Captured, judge: Judge, tuned: Tuned, metric: Metric, details: Details) -> Conversion:
    program, observed, plan = captured.program, judge.observed, tuned.plan
    affordable, cases = set(judge.affordable()), []
    for numbers in observed.by_entry.values():
        worst = sorted(affordable.intersection(numbers), key=lambda number: -tuned.verdict.comparisons[number].error)
        cases += worst[:_BATCHES_FOR_SAVING] or [min(numbers, key=lambda number: observed.facts[number].flops)]
    pairs = cache(lambda number: (observed.batches[number], observed.reference(number)))
    expected = Expected(list(map(pairs, cases)), [pairs(each[0]) for each in observed.by_entry.values()], metric)

    meaning = edits(program.graph, plan)
    converted = tuned.converted or program.converted(meaning, captured.example, pairs(0)[1])
    # If no plan was faster, return a copy of the original model, which keeps any fused paths that it has.
    is_unchanged = plan.policy.goal.has_kernels and not (plan.lowers_anything or plan.is_device_specific)
    better = tuned.module or (program.original() if is_unchanged else None)
    if isinstance(program, GenerationProgram):  # Only the model's own class has generate().
        better = apply(program.model, plan)
    module = converted.module if better is None else better
    report = report_of(program, meaning, observed.profile, tuned, details)
    return Conversion(module, plan, report, converted, expected)
