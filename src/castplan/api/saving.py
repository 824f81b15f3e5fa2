"""Saving: write a draft, reload it, compare it with FP32, and only then give it its name."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from castplan.backends.runtimes import runtimes_for
from castplan.backends.writing.destinations import add_receipt
from castplan.backends.writing.formats import folder_format_for, format_for, names_a_folder
from castplan.backends.writing.job import Case, Job, Written, case_for, resized_case
from castplan.backends.writing.library_folders import LibraryFolder, has_library
from castplan.backends.writing.places import File, FileInAFolder, Folder
from castplan.backends.writing.reuse import Draft
from castplan.backends.writing.sentence_sources import AsItsTransformer
from castplan.base.characters import one_line
from castplan.base.errors import CastplanError, ToleranceError, figure
from castplan.base.files import identity_of
from castplan.base.log import caught, log
from castplan.capture.sentence_models import sentence_class_of
from castplan.core.exact import ROUTER
from castplan.core.plan import Plan
from castplan.core.targets import check_target
from castplan.metrics.outputs import Metric, overall
from castplan.process.devices import parse_device
from castplan.programs.program import Converted, Inputs
from castplan.worker.process import RunError, Worker, with_operators
from castplan.worker.session import UnsupportedFileError

_HOLD_PREPARED_WEIGHTS = ("torchscript", "pt2")
_HOLD_FLOATS_ALONE = ("aoti", "tvm")


@dataclass(frozen=True)
class Saved:
    path: Path
    format: str
    errors: Mapping[str, float]  # The reloaded file's error against FP32, by how it was run.
    notes: tuple[str, ...]  # What whoever loads the file needs to know.
    load_options: dict[str, Any] = field(default_factory=dict)  # What the stock loader must be given, if anything.
    how_to_load: tuple[str, ...] = ()  # Lines of Python that load the file.
    plan: Plan | None = field(default=None, repr=False)  # The plan that the file follows.
    # For a format that holds no state: the first value of each input through which the model's state is passed.
    initial_state: Mapping[str, torch.Tensor] = field(default_factory=dict, repr=False)
    files: tuple[Path, ...] = ()  # All that was written: the file and those beside it, or those in the folder.
    size: int = 0  # Their bytes together.
    seconds: float | None = None  # One call on the first sample, if the file was timed.

    @property
    def error(self) -> float | None:
        """The worst of `errors`, or None if nothing here can run the file."""
        return max(self.errors.values(), default=None)

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Expected:
    """Some of the samples, each with FP32's outputs for it."""

    cases: Sequence[tuple[Inputs, Any]]
    firsts: Sequence[tuple[Inputs, Any]]  # The first sample of each entry.
    metric: Metric
    scales: Mapping[str, float] | None = None  # An output that is smaller than its scale is judged against that.
    # For a share of rows: how much higher the module's own is on these cases than on all the samples.
    bad_luck: float = 0.0
    drafts: Sequence[Draft | None] = ()  # The files that the search has verified on them.


def save(
    converted: Converted,
    plan: Plan,
    expected: Expected,
    path: Path,
    name: str | None,
    method: str | None,
    options: Mapping[str, Any],
    model: Any = None,
    timed: bool = False,
) -> Saved:
    """`model` is the FP32 one, which knows what else belongs in a folder."""
    generates = plan.cache is not None
    format = folder_format_for(name or plan.policy.goal.format) if generates else format_for(path, name)
    write = format.writer(options, generates)
    check_target(plan.policy.goal, format.name)
    check_holds_integers(format.name, plan)
    if plan.is_device_specific and format.name not in _HOLD_PREPARED_WEIGHTS:
        raise CastplanError(
            f"A {format.name} file cannot hold weights packed for this CPU. Save it as TorchScript (.pt), or convert "
            'with the target for that format or with target="generic".'
        )
    options = dict(options)
    format.check_device(options.get("device"))
    device = parse_device(options.pop("device", None) or converted.device)
    source = converted.source_for(format.name, method)

    for model_file in getattr(source, "files", ()):
        if identity_of(model_file) in map(identity_of, (path, *format.beside(path))):
            raise CastplanError(
                f"Saving as {path} would overwrite {model_file}, which is the FP32 model. Choose another name."
            )

    place = Folder(path, format) if generates else File(path, format)
    if not generates and has_library(model, method) and names_a_folder(path, format):
        source, expected = _as_the_library_calls_it(model, source, expected)
        place = FileInAFolder(path, format, LibraryFolder(model, format.name, source.interface.names))  # type: ignore[attr-defined]

    def cases(pairs: Sequence[tuple[Inputs, Any]]) -> list[Case]:
        return list(filter(None, (case_for(source, *pair, expected.metric, scales=expected.scales) for pair in pairs)))

    with ExitStack() as drafts:
        draft = place.open(drafts)
        first = cases([*expected.firsts, *expected.cases])[0]
        log.info("Writing %s as %s", path, format.name)
        job = Job(source, draft, device, cases(expected.cases), first, plan)
        if verified := [own for own in expected.drafts if own and not options and own.stands_for(job, format)]:
            written = verified[0].copied(job)
        else:
            resized = (resized_case(*pair, expected.metric, expected.scales, plan) for pair in source.other_sizes())
            written = write(job := replace(job, cases=[*job.cases, *resized]), **options)
        add_receipt(format, draft, written.companions)
        notes = [*source.notes(), *written.notes]
        with Worker() as worker:
            runner = with_operators(worker, written.operators, notes)
            errors, seconds = _verify(path, format.name, job, written, runner, notes, expected.bad_luck, timed)
        written = place.finish(draft, written)
    files = tuple(place.files(written))
    size = sum({identity_of(file): file.stat().st_size for file in files}.values())  # A link adds nothing.
    lines = (f"path = {str(path)!r}", *written.how_to_load) if written.how_to_load else ()
    state = {name: tensor.clone() for name, tensor in written.state.items()}
    printed = tuple(map(one_line, (*notes, *written.notes)))
    load_options = dict(written.load_options)
    return Saved(path, format.name, errors, printed, load_options, lines, plan, state, files, size, seconds)


def _as_the_library_calls_it(model: Any, source: Any, expected: Expected) -> tuple[Any, Expected]:
    if not sentence_class_of(model):
        return source, expected
    inner = AsItsTransformer(model, source)
    cases, firsts = (
        [(inputs, inner.renamed(reference)) for inputs, reference in pairs]
        for pairs in (expected.cases, expected.firsts)
    )
    return inner.source, replace(expected, cases=cases, firsts=firsts, scales=inner.renamed(expected.scales or {}))


def check_holds_integers(format: str, plan: Plan) -> None:
    if plan.integer_dtypes and format in _HOLD_FLOATS_ALONE:
        raise CastplanError(
            f"The {format} format has float schemes alone, and this result has {plan.integer_dtypes[-1]} weights. "
            'Convert with dtype="float16", or save as .onnx, .xml, .pt2 or .pt.'
        )


def _verify(
    path: Path,
    format: str,
    job: Job[Any],
    written: Written,
    worker: Worker,
    notes: list[str],
    bad_luck: float,
    timed: bool,
) -> tuple[dict[str, float], float | None]:
    """The draft's error in each runtime of its format, and its time. Raises if an error is above the tolerance."""
    if not written.cases:
        return {}, None
    draft, errors, seconds = written.stand_in or job.path, {}, None
    options = {"load_options": dict(written.load_options), **written.options}
    for runtime in runtimes_for(format, draft, options):
        how = (runtime.how_saved or runtime.how).format(**options)
        if written.errors.get(runtime.name, math.inf) < job.limit:
            errors[how] = written.errors[runtime.name]
            continue
        try:
            session = runtime.open(draft, options, worker)
            error = overall(
                [case.compare(written.outputs(case, case.reference, session.run)) for case in written.cases]
            )
        except UnsupportedFileError as unsupported:
            caught("The file is not verified %s", runtime.how)
            notes.append(str(unsupported))
            continue
        except RunError as failure:
            raise CastplanError(
                f"The file was not written, because it does not load and run {runtime.how}: {failure}.\n"
                "Check that stock torch can write the FP32 model in this format, or try another."
            ) from failure
        if not runtime.is_simulation and (ran_on := session.device) != job.device.type:
            notes.append(f"It is for {job.device}, but was verified on {ran_on} alone. Run castplan check there.")
        errors[how] = max(error - bad_luck, 0.0)
        log.info("The draft's error is %s %s", figure(errors[how]), how)
        if errors[how] > job.limit:
            overflow = f"The first node to overflow is {node}. " if (node := session.first_overflow) else ""
            raise ToleranceError(
                f"{path} was not written: {how}, its error is {figure(errors[how])}, above the tolerance "
                f"{figure(job.limit)}. {overflow}{_advice(job.plan, written)}"
            )
        if timed and not runtime.is_simulation and not written.state and not written.stand_in:
            seconds = session.time(written.arranged(job.first.batch), job.first.method)
        session.close()
    return errors, seconds


def _advice(plan: Plan, written: Written) -> str:
    """Under any tolerance, a runtime's own rounding can tip a router's choice."""
    if plan.policy.goal.format or all(op.reason != ROUTER.text for op in plan.ops):
        return written.advice
    return (
        "The model routes its tokens, and one near a tie may get another expert there. Convert with the target of "
        'that runtime, such as target="onnxruntime", which searches in the file itself.'
    )
