"""`check`, from top to bottom."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from castplan.api.checking.calls import OneCall, PlayedStream
from castplan.api.checking.embeddings import embedding_reader
from castplan.api.checking.files import OpenFile
from castplan.api.checking.generation import FolderCheck, Step, first_step_above
from castplan.api.checking.kept import KeptRuns
from castplan.api.checking.reference import Reference, Referred, reference_for
from castplan.api.checking.speed import Speed, measure_speed
from castplan.backends.runtimes import runtimes_for
from castplan.backends.writing.formats import format_of
from castplan.base.characters import one_line
from castplan.base.errors import CastplanError
from castplan.base.generation import FILE_NAMES, MASK
from castplan.base.log import caught
from castplan.base.scratch import Scratch, needing_temporary_room
from castplan.capture.generation.prompts import STEPS
from castplan.capture.huggingface import is_pretrained, label_names
from castplan.capture.model import argument_names
from castplan.capture.onnx_file import OnnxFile, onnx_frontend
from castplan.capture.streams import with_first_values
from castplan.core.policy import CUSTOM_METRIC
from castplan.inputs.samples import Batch, Stream, Streams, read_batches
from castplan.inputs.sources import sources_of
from castplan.inputs.spool import Mapped
from castplan.metrics.distances import check_enough_rows
from castplan.metrics.outputs import Comparison, Metric, floors_of, overall
from castplan.process.state import isolated
from castplan.report.agreement import Agreement
from castplan.report.data import OutputReport
from castplan.report.samples import JudgedSamples, WorstSample
from castplan.report.summary import metric_used, output_reports
from castplan.worker.process import Worker
from castplan.worker.session import UnsupportedFileError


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
    imports: Sequence[str] = (),
    timed: bool = False,
    method: str = "forward",
    steps: int = STEPS,
    device: torch.device | None = None,
    kept: KeptRuns | None = None,
    library: Path | None = None,
    shows_samples: bool = False,
) -> Checked:
    """`imports` are the modules that the worker must import before it can load the file. `steps` is for a folder.

    A torch model runs where its weights are. `device` is for a model that has none to show it, such as an ONNX file.
    `kept` is shared by several checks of one model and samples. `library` is the folder that has the file's config.
    """
    format = format_of(path)
    format.require()
    notes, kept, sources = set[str](), kept or KeptRuns(is_on=False), sources_of([samples])
    batches: Sequence[Batch] = ()
    answering = None
    alone = path / FILE_NAMES[format.name].alone if path.is_dir() else path
    file_path = alone if is_pretrained(model) and not model.can_generate() and alone.is_file() else path
    with isolated(), needing_temporary_room(), Worker() as worker, Scratch() as scratch:
        if file_path.is_dir():
            folder = FolderCheck(path, format.name, model, worker, notes)
            samples = read_batches(samples, None)
            comparisons, sessions = folder.compare_all(samples, steps, metric, kept), folder.sessions
            measure, other_token = partial(folder.speed, samples, steps), folder.first_other_token
            answering = folder.continuations
        else:
            is_onnx = isinstance(model, OnnxFile)
            weights = () if is_onnx else model.parameters()
            device = next((weight.device for weight in weights), device or torch.device("cpu"))
            reference = reference_for(model, device, kept.notes, method)
            played: Sequence[OneCall | PlayedStream]
            if isinstance(samples, Streams):
                first, played = _streams(samples, model, reference, device, notes, method)
            else:
                batches = read_batches(samples, device)
                first, played = batches[0], Mapped(OneCall, kept.of("calls", partial(_untimed, reference), batches))
            opened = _comparable(file_path, format.name, model, scratch, notes) if is_onnx else file_path
            files = _open_everywhere(
                opened, format.name, device, worker, imports, notes, method, isinstance(samples, Streams)
            )
            as_read = embedding_reader(model, library, notes)
            for file in files.values():
                file.as_read = as_read
                file.offer_state({} if is_onnx else dict(model.named_buffers()))
            with _about_batch(1, "Batch 1 does not fit. "):
                if is_onnx and metric == "auto" and (better := reference(first).metric):
                    metric = better[0]
                    notes.add(better[1])
            comparisons = _compare_all(files, played, metric, notes)
            # The reference starts afresh for each batch, so a file with state must too.
            if not isinstance(samples, Streams) and any(file.restart_if_stateful() for file in files.values()):
                comparisons = _compare_all(files, played, metric, notes)
            files = {how: files[how] for how in comparisons}
            sessions, other_token = {how: file.session for how, file in files.items()}, None
            measure = partial(lambda: measure_speed(model, reference(first).call, device, files))
        if not comparisons:
            raise CastplanError(f"No runtime here can run {path}. {' '.join(sorted(notes))}")
        first_overflow = next(filter(None, (session.first_overflow for session in sessions.values())), None)
        speed = measure() if timed else None
        errors = {how: overall(found) for how, found in comparisons.items()}
        worst = comparisons[max(errors, key=errors.__getitem__)]
        judged = JudgedSamples(worst, sources, lambda batch: batches[batch].kwargs.get(MASK) if batches else None)
        worst_samples = judged.worst_shown(label_names(model), answering) if shows_samples else judged.worst()

    if metric == "top1" and max(errors.values()) <= tolerance:
        check_enough_rows(sum(comparison.rows for comparison in worst), tolerance)
    reports = output_reports(worst)
    return Checked(
        path=str(path),
        format=format.name,
        passed=max(errors.values()) <= tolerance,
        error=max(errors.values()),
        tolerance=tolerance,
        metric=metric_used(metric, reports) if isinstance(metric, str) else CUSTOM_METRIC,
        errors=errors,
        batches=len(worst),
        worst_batch=1 + max(range(len(worst)), key=lambda number: worst[number].error),
        outputs=reports,
        first_overflow=first_overflow,
        notes=tuple(sorted(map(one_line, notes | kept.notes))),
        speed=speed,
        first_step_above=first_step_above(comparisons, tolerance),
        first_other_token=other_token,
        samples=judged.count(),
        agreement=judged.agreement(),
        worst_samples=worst_samples,
    )


def _untimed(reference: Reference, batch: Batch) -> Referred:
    """Its `call` would hold the batch in memory."""
    return reference(batch)._replace(call=tuple)


def _comparable(path: Path, format: str, model: OnnxFile, scratch: Path, notes: set[str]) -> Path:
    """Against an ONNX model that draws random numbers, both sides get the same fixed ones."""
    frontend = onnx_frontend()
    (scratch / "model").mkdir()
    if frontend.twin_with_fixed_noise(model.path, scratch / "model") == model.path:
        return path
    if format != "onnx":
        raise CastplanError(f"{model.path} draws random numbers, which can be fixed only in another ONNX file.")
    notes.add(frontend.NOISE_NOTE)
    return frontend.twin_with_fixed_noise(path, scratch)


def _open_everywhere(
    path: Path,
    format: str,
    device: torch.device,
    worker: Worker,
    imports: Sequence[str],
    notes: set[str],
    method: str,
    stateful: bool,
) -> dict[str, OpenFile]:
    """The file in each runtime of its format, by how it is run."""
    runtimes, files = runtimes_for(format, path, {}), {}
    if (imports or torch.ops.loaded_libraries) and any(runtime.is_torch for runtime in runtimes):
        worker.register((), imports)  # If this fails and the file needs them, it is loaded here, with a note.
    for runtime in runtimes:
        try:
            files[runtime.how] = OpenFile(path, runtime, device, worker, notes, method, stateful)
        except UnsupportedFileError as error:
            caught("The file is not checked %s", runtime.how)
            notes.add(str(error))
    return files


def _streams(
    streams: Streams, model: Any, afresh: Reference, device: torch.device, notes: set[str], method: str
) -> tuple[Batch, Sequence[PlayedStream]]:
    """The first step, and each stream as FP32 plays it."""
    names, said, filled = argument_names(model, method), list[str](), list[Stream]()
    for number, stream in enumerate(streams, 1):
        with _about_batch(number):
            on_device = Stream(read_batches(stream.steps, device), stream.carry)
            filled.append(with_first_values(on_device, names, lambda batch: afresh(batch).outputs, said))
    notes.update(said)

    def play(stream: Stream) -> PlayedStream:
        return PlayedStream(reference_for(model, device, notes, method, keeps_state=True), stream, names)

    return next(iter(filled[0].steps)), Mapped(play, filled)


def _compare_all(
    files: dict[str, OpenFile], played: Sequence[OneCall | PlayedStream], metric: Metric, notes: set[str]
) -> dict[str, list[Comparison]]:
    """Each sample's error in each runtime that can run the file. FP32 runs as `played` is read, one at a time."""
    comparisons: dict[str, dict[int, Comparison]] = {how: {} for how in files}

    def compare_one(number: int, floors: Mapping[str, float]) -> Mapping[str, float]:
        with _about_batch(number, f"Batch {number} does not fit. "):
            expected = played[number - 1]
        for how in list(comparisons):
            with _about_batch(number):
                try:
                    comparisons[how][number] = expected.compare(files[how], metric, floors, notes)
                except UnsupportedFileError as error:
                    caught("The file is not checked %s", how)
                    notes.add(str(error))
                    del comparisons[how]
        return expected.sizes

    sizes = [compare_one(number, {}) for number in range(1, len(played) + 1)]
    floors = floors_of(sizes)  # Only now is it known which outputs are near zero beside their usual size.
    for number, own in enumerate(sizes, 1):
        if any(size < floors[name] for name, size in own.items()):
            compare_one(number, floors)
    return {how: list(each.values()) for how, each in comparisons.items()}


@contextmanager
def _about_batch(number: int, prefix: str = "") -> Iterator[None]:
    try:
        yield
    except CastplanError as error:
        raise CastplanError(f"{prefix}{error}", batch=number) from error
