"""`convert`, from top to bottom, and its result."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.export import ExportedProgram

from castplan.api import continuations
from castplan.api.measured import Extras, MeasuredModel, Outcome
from castplan.api.options import (
    DEFAULT_GRADIENT_TOLERANCE,
    DEFAULT_TOLERANCE,
    check_onnx_target,
    check_training,
    is_for_generation,
    policy_from,
    saved_plan,
    tolerance_in,
)
from castplan.api.room import check_room
from castplan.api.saving import Expected, Saved, check_holds_integers, save
from castplan.backends.writing.formats import FORMATS
from castplan.backends.writing.job import case_for
from castplan.base.characters import one_line
from castplan.base.errors import CastplanError, ToleranceError, figure
from castplan.base.files import PathLike
from castplan.base.generation import MASK
from castplan.base.log import caught, log
from castplan.base.progress import Progress
from castplan.base.scratch import needing_temporary_room
from castplan.base.sizes import bytes_in
from castplan.capture.generation.capture import capture_generation
from castplan.capture.generation.prompts import read_prompts
from castplan.capture.huggingface import label_names
from castplan.capture.model import capture
from castplan.capture.onnx_file import onnx_file_for, with_arrays_read
from castplan.capture.selecting import Selector
from castplan.capture.sentence_models import RERANKER, sentence_class_of
from castplan.capture.sentence_samples import with_texts_read
from castplan.capture.versions import naming_an_untested_transformers
from castplan.core.plan import Plan
from castplan.core.policy import CUSTOM_METRIC
from castplan.core.selectors import select
from castplan.eager.training.step import Loss, evaluating
from castplan.inputs.samples import Batch, read_samples
from castplan.inputs.sources import Sources, sources_of
from castplan.metrics.outputs import Metric
from castplan.models.selectors import Selectors
from castplan.process.state import isolated
from castplan.programs.program import Captured, Converted
from castplan.report.explaining import measure_later
from castplan.report.report import Report
from castplan.report.samples import JudgedSamples
from castplan.search.gradients import GradientJudge
from castplan.search.tuner import Tuner
from castplan.weights.encoder import Encoded
from castplan.weights.store import writes_to

_TIGHTER = (0.5, 0.25)  # The shares of the tolerance that a repeated search aims at.

T = TypeVar("T")


class _Samples(NamedTuple):
    """What a report needs to speak of the samples."""

    sources: Sources | None
    mask_of: Callable[[int], torch.Tensor | None]
    prompts: Sequence[Batch] | None  # They are given for a model that generates.


@dataclass(frozen=True)
class _Origin:
    """What a result came from."""

    measured: MeasuredModel
    samples: _Samples
    judged: JudgedSamples
    most_size: float
    # If `save` may search again: the state of the result's weights, whose changes a new search would undo.
    writes: list[int] | None

    def __reduce__(self) -> Any:
        """A copy cannot take the FP32 model along."""
        return type(None), ()


@dataclass(frozen=True, eq=False)
class Conversion:
    module: nn.Module = field(repr=False)
    plan: Plan
    report: Report = field(repr=False)
    _converted: Converted = field(repr=False)
    _expected: Expected = field(repr=False)
    _origin: _Origin | None = field(default=None, repr=False)

    @needing_temporary_room()
    def at(self, *, tolerance: float | None = None, max_size: float | str | None = None) -> "Conversion":
        """Another verified result for the same model and samples, from what was already captured and measured.

        With `max_size` alone it has the least error that fits. `report.frontier` shows what there is to choose from.
        """
        if tolerance is None and max_size is None:
            raise CastplanError("at() needs a tolerance, a max_size or both.")
        origin = self._linked()
        tolerance = self.plan.with_tolerance(tolerance_in(tolerance)).policy.tolerance  # The policy refuses a bad one.
        most_size = bytes_in(max_size)
        with isolated():
            outcome = origin.measured.search_again(tolerance, most_size)
            return _result(outcome, origin.measured, origin.samples, most_size)

    def report_with_samples(self) -> Report:
        """The report with the text of the worst samples, and their answers beside FP32's. `report` has neither."""
        origin = self._linked()
        model, prompts = origin.measured.model, origin.samples.prompts
        with isolated():
            answering = None if prompts is None else continuations.in_torch(model, self.module, prompts)
            return replace(self.report, worst_samples=origin.judged.worst_shown(label_names(model), answering))

    def _linked(self) -> _Origin:
        if self._origin is None:
            raise CastplanError("This result is a copy, which has no link to the FP32 model. Convert again.")
        return self._origin

    def save(self, path: PathLike, format: str | None = None, *, method: str | None = None, **options: Any) -> Saved:
        """Write the model, reload it in a fresh process and compare it with FP32.

        The format follows from the suffix (.pt2, .pt, .onnx, .xml), or is named: "aoti", "tvm". Every format takes
        `device`, to write for another one; "tvm" also takes `cpu` and `fixed_sizes`.
        A file holds one method, which is `forward` unless
        `method` names another. A model that generates is saved as a folder, in the format "onnx", "openvino" or "aoti".
        So is any other transformers model, if `path` has no suffix and `format` is "onnx" or "openvino".

        If a generic result misses the tolerance in the format's runtime, the search is repeated with more room, and
        the file follows the new plan, which is the `plan` of what is returned.

        If any step fails, nothing is written and an older file at `path` stays whole. What the file's
        loader needs to know is printed to standard error, and is also in the result's `notes`.
        """
        return with_room_to_save(self, lambda result: result.save_as_planned(path, format, method=method, **options))[1]

    def save_as_planned(
        self,
        path: PathLike,
        format: str | None = None,
        *,
        method: str | None = None,
        timed: bool = False,
        **options: Any,
    ) -> Saved:
        """Like `save`, but a file that misses the tolerance is an error at once. `timed` asks for its `seconds`."""
        model = self._origin and self._origin.measured.model
        with isolated():
            saved = save(self._converted, self.plan, self._expected, Path(path), format, method, options, model, timed)
        for note in saved.notes:
            print(one_line(f"{saved.path}: {note}"), file=sys.stderr)
        if saved.how_to_load:
            lines = (f"{saved.path}: Load it with:", *saved.how_to_load)
            print("\n    ".join(map(one_line, lines)), file=sys.stderr)
        return saved

    def _encoded(self) -> dict[str, Encoded]:
        assert self._origin is not None
        return self._origin.measured.encoded_by_name(self.plan)

    def to_relax(self) -> Any:
        """A `tvm.IRModule` of plain Relax ops with the weights bound, for the first sample's sizes."""
        from castplan.backends.tvm.file import relax_module

        check_holds_integers("tvm", self.plan)

        with isolated():
            source: Any = self._converted.source_for("tvm")
            cases = (case_for(source, *pair, self._expected.metric) for pair in self._expected.firsts)
            return relax_module(source, next(filter(None, cases)).batch)


def _described(captured: Captured, sources: Sources | None, prompts: Sequence[Batch] | None) -> _Samples:
    interface = getattr(captured.program, "interface", None)  # Only single calls of one torch method have one.

    def mask_of(batch: int) -> torch.Tensor | None:
        return interface.by_argument(captured.batches[batch]).get(MASK) if interface else None

    return _Samples(sources, mask_of, prompts)


def _result(
    outcome: Outcome, measured: MeasuredModel, samples: _Samples, most_size: float, was_searched: bool = True
) -> Conversion:
    judged = JudgedSamples(outcome.tuned.verdict.comparisons, samples.sources, samples.mask_of)
    report = replace(
        outcome.report,
        samples=judged.count(),
        unseen_samples=judged.count(outcome.tuned.held_out),
        agreement=judged.agreement(),
        worst_samples=judged.worst(),
    )
    # A timed target has run its own file already, so only a generic result may be searched again when it is saved.
    writes = writes_to(outcome.converted.module) if was_searched and not outcome.plan.policy.goal.is_timed else None
    origin = _Origin(measured, samples, judged, most_size, writes)
    return Conversion(outcome.module, outcome.plan, report, outcome.converted, outcome.expected, origin)


def with_room_to_save(result: Conversion, save_files: Callable[[Conversion], T]) -> tuple[Conversion, T]:
    """Each runtime rounds in its own way, so a plan that passes in torch with little room can miss in a file."""
    tolerance = result.plan.policy.limit
    for share in _TIGHTER:
        try:
            return result, save_files(result)
        except ToleranceError as miss:
            caught("A file missed the tolerance.")
            if (origin := result._origin) is None or origin.writes != writes_to(result._converted.module):
                raise
            aim = figure(share * tolerance)
            print(f"{miss}\nSearching again, for a tolerance of {aim}.", file=sys.stderr)
            try:
                tighter = result.at(tolerance=share * tolerance, max_size=origin.most_size)
            except ToleranceError:
                raise miss from None
        note = f"A file missed the tolerance in its own runtime, so the search was repeated for {aim}."
        report = replace(tighter.report, tolerance=tolerance, notes=(*tighter.report.notes, note))
        result = replace(tighter, plan=tighter.plan.with_tolerance(tolerance), report=report)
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
    max_size: float | str | None = None,
    journal: PathLike | None = None,
) -> Conversion:
    """Convert an FP32 model to mixed precision, and check it against the original on the samples.

    Args:
        model: An `nn.Module`, an `ExportedProgram`, a `ScriptModule`, or the path of a .pt2, TorchScript
            or ONNX file. It is not changed.
        samples: Real inputs: one batch (a tensor, a tuple of arguments or a mapping of keyword arguments),
            or a list or other iterable of batches, which is read once. For a model with state, a `Stream` or a list
            of them. For a `SentenceTransformer` also a list of texts, and for a `CrossEncoder` a list of pairs.
            None if only `methods` are to be converted.
        dtype: float16 or bfloat16 for that and FP32 alone. "int8" or "int4" for the narrowest integers to use.
            "auto" is float16 for `generic`, and for any other target whatever its runtime has.
        tolerance: The largest error allowed on any batch. None applies the rules with no search.
        metric: "auto", "l2", "logits", "kl", "top1", "cosine", "absolute", "detections", "spectral", or a function of
            (reference outputs, outputs).
        keep_fp32: What must stay FP32: module paths or globs, module classes or instances, or op names.
        force_low: What must be low even if the rules or the numbers say otherwise; the same selectors.
        target: "generic" for the smallest model, which saves in every format. Or the fastest that is measured here
            in one runtime: "native" for torch, "aoti", "onnxruntime", "openvino" or "tvm".
        io: "keep" for inputs and outputs in their own dtypes, or "low" for low ones wherever the plan is.
        dynamic_shapes: As for `torch.export`. By default every size that the model does not fix is free.
        plan: A saved plan to apply and verify instead of searching.
        progress: Whether to show the steps. By default there are bars on a terminal, and lines if it takes long.
        methods: Samples for the model's other methods, by name. They share their weights and one plan.
        compile: For `native`, also try `torch.compile`, and keep it if it is faster. It takes minutes.
        outputs: The outputs to keep, by name, glob or index. What feeds only the others is dropped.
        task: "generate" for a transformers model that is to generate with a key-value cache. The samples are prompts.
        loss: For a plan to train with: a function from the outputs to a scalar. The gradients are then judged too.
        gradient_tolerance: The largest relative error of any weight's gradient. None measures, and pins nothing.
        cpu: For "tvm" and "onnxruntime", the ARM CPU to plan for in place of this machine, such as "graviton3".
        max_size: The most that the weights may take: bytes, or text such as "90MB". With `tolerance=None`, the result
            has the least error that fits.
        journal: A folder in which the measurements are kept, so that the same call goes on from them if it is stopped.

    Raises:
        CastplanError: For any bad input. It is a `ToleranceError` if the tolerance cannot be met.
    """
    if metric == "auto" and plan is None and sentence_class_of(model) == RERANKER:
        metric = "logits"  # Its scores are logits, and are named so in a folder's file.
    policy = policy_from(model, dtype, tolerance, metric, keep_fp32, force_low, target, io, cpu)
    most_size = bytes_in(max_size)
    if plan is not None:
        if most_size < math.inf:
            raise CastplanError("A saved plan is applied as it is, so it has its size already. Leave out max_size.")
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
    check_room(model, policy, generates)
    bars = Progress(progress)
    bars.expect(2 + (Tuner.steps(policy) if plan is None else 1) + bool(loss) + compile)

    samples = with_texts_read(model, samples)
    sources = sources_of([*([] if samples is None else [samples]), *(methods or {}).values()])
    if onnx_file := onnx_file_for(model):
        check_onnx_target(policy)
        model, samples = onnx_file, with_arrays_read(samples)

    with isolated(), ExitStack() as modes:
        gradients, prompts = None, None
        if loss and isinstance(model, nn.Module):
            samples = read_samples(samples)
            gradients = GradientJudge(model, samples, loss)
            modes.enter_context(evaluating(model))  # The graph is the model as it will be served.
        with bars.stage("Capturing the model"), naming_an_untested_transformers(model):
            if generates:
                captured = capture_generation(model, prompts := read_prompts(model, samples))
            else:
                captured = capture(model, samples, dynamic_shapes, methods, outputs)
        program = captured.program
        if captured.metric and metric == "auto":
            metric, note = captured.metric
            policy = replace(policy, metric=metric)
            program.notes.append(note)
        log.info("Captured %d ops in %s, on %s.", len(program.graph.ops), ", ".join(program.entries), program.device)
        if plan is None:
            select(program.graph, policy)  # A mistyped selector should fail before the long steps.
        for_page = partial(measure_later, model, dynamic_shapes, metric, progress)
        has_page = not methods and outputs is None
        extras = Extras(
            gradients, gradient_tolerance, compile, for_page if has_page else None, Path(journal) if journal else None
        )
        measured = MeasuredModel(model, captured, policy, metric, extras, bars)
        described = _described(captured, sources, prompts)
        outcome = measured.search(policy.tolerance, most_size) if plan is None else measured.follow(plan)
        return _result(outcome, measured, described, most_size, was_searched=plan is None)
