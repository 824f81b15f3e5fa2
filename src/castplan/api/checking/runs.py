"""Runs a saved file or folder beside the FP32 model, in each runtime of its format."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from castplan.api.checking.calls import OneCall, PlayedStream
from castplan.api.checking.embeddings import embedding_reader
from castplan.api.checking.files import OpenFile
from castplan.api.checking.generation import FolderCheck, Step
from castplan.api.checking.kept import KeptRuns
from castplan.api.checking.reference import Reference, Referred, reference_for
from castplan.api.checking.speed import Speed, measure_speed
from castplan.backends.runtimes import Session, runtimes_for
from castplan.base.errors import CastplanError
from castplan.base.generation import MASK
from castplan.base.log import caught
from castplan.capture.generation.prompts import STEPS
from castplan.capture.model import argument_names
from castplan.capture.onnx_file import OnnxFile, onnx_frontend
from castplan.capture.streams import with_first_values
from castplan.inputs.samples import Batch, Stream, Streams, read_batches
from castplan.inputs.spool import Mapped
from castplan.metrics.outputs import Comparison, Metric, floors_of
from castplan.report.samples import Answering
from castplan.worker.process import Worker
from castplan.worker.session import UnsupportedFileError


@dataclass(frozen=True)
class Running:
    """How files are run. The checks of one model and samples share it, so that FP32 runs once for them all."""

    imports: Sequence[str] = ()  # The modules that the worker must import before it can load the file.
    method: str = "forward"
    steps: int = STEPS  # The tokens that a folder generates.
    device: torch.device = field(default=torch.device("cpu"))  # A torch model runs where its weights are instead.
    kept: KeptRuns = field(default_factory=partial(KeptRuns, is_on=False))


@dataclass(frozen=True)
class Runs:
    comparisons: dict[str, list[Comparison]]  # Each batch's, by how the file was run.
    metric: Metric
    sessions: Sequence[Session]
    measure_speed: Callable[[], Speed]
    batches: Sequence[Batch] = ()  # Streams and generations have none.
    answering: Answering | None = None
    first_other_token: Step | None = None

    def mask_of(self, batch: int) -> Any:
        return self.batches[batch].kwargs.get(MASK) if self.batches else None


class Runner:
    def __init__(self, model: Any, format: str, running: Running, worker: Worker) -> None:
        self.notes: set[str] = set()
        self._model, self._format, self._running, self._worker = model, format, running, worker
        self._is_onnx = isinstance(model, OnnxFile)
        weights = () if self._is_onnx else model.parameters()
        self._device = next((weight.device for weight in weights), running.device)

    def on_folder(self, path: Path, samples: Iterable[Any], metric: Metric) -> Runs:
        folder = FolderCheck(path, self._format, self._model, self._worker, self.notes)
        prompts, steps = read_batches(samples, None), self._running.steps
        return Runs(
            folder.compare_all(prompts, steps, metric, self._running.kept),
            metric,
            list(folder.sessions.values()),
            partial(folder.speed, prompts, steps),
            answering=folder.continuations,
            first_other_token=folder.first_other_token,
        )

    def on_file(self, path: Path, samples: Iterable[Any], metric: Metric, library: Path | None, scratch: Path) -> Runs:
        model, kept, has_streams = self._model, self._running.kept, isinstance(samples, Streams)
        reference = reference_for(model, self._device, kept.notes, self._running.method)
        batches: Sequence[Batch] = ()
        played: Sequence[OneCall | PlayedStream]
        if isinstance(samples, Streams):
            first, played = self._streams(samples, reference)
        else:
            batches = read_batches(samples, self._device)
            first, played = batches[0], Mapped(OneCall, kept.of("calls", partial(_untimed, reference), batches))

        files = self._open_everywhere(self._comparable(path, scratch) if self._is_onnx else path, has_streams)
        as_read = embedding_reader(model, library, self.notes)
        for file in files.values():
            file.as_read = as_read
            file.offer_state({} if self._is_onnx else dict(model.named_buffers()))
        with _about_batch(1, "Batch 1 does not fit. "):
            if self._is_onnx and metric == "auto" and (better := reference(first).metric):
                metric, why = better
                self.notes.add(why)

        comparisons = _compare_all(files, played, metric, self.notes)
        # The reference starts afresh for each batch, so a file with state must too.
        if not has_streams and any(file.restart_if_stateful() for file in files.values()):
            comparisons = _compare_all(files, played, metric, self.notes)
        files = {how: files[how] for how in comparisons}

        def speed() -> Speed:
            return measure_speed(model, reference(first).call, self._device, files)

        return Runs(comparisons, metric, [file.session for file in files.values()], speed, batches)

    def _comparable(self, path: Path, scratch: Path) -> Path:
        """Against an ONNX model that draws random numbers, both sides get the same fixed ones."""
        frontend, original = onnx_frontend(), self._model.path
        (scratch / "model").mkdir()
        if frontend.twin_with_fixed_noise(original, scratch / "model") == original:
            return path
        if self._format != "onnx":
            raise CastplanError(f"{original} draws random numbers, which can be fixed only in another ONNX file.")
        self.notes.add(frontend.NOISE_NOTE)
        return frontend.twin_with_fixed_noise(path, scratch)

    def _open_everywhere(self, path: Path, stateful: bool) -> dict[str, OpenFile]:
        """The file in each runtime of its format, by how it is run."""
        runtimes, files = runtimes_for(self._format, path, {}), {}
        imports, method = self._running.imports, self._running.method
        if (imports or torch.ops.loaded_libraries) and any(runtime.is_torch for runtime in runtimes):
            # If this fails and the file needs them, it is loaded here, with a note.
            self._worker.register((), imports)
        for runtime in runtimes:
            try:
                files[runtime.how] = OpenFile(path, runtime, self._device, self._worker, self.notes, method, stateful)
            except UnsupportedFileError as error:
                caught("The file is not checked %s", runtime.how)
                self.notes.add(str(error))
        return files

    def _streams(self, streams: Streams, afresh: Reference) -> tuple[Batch, Sequence[PlayedStream]]:
        """The first step, and each stream as FP32 plays it."""
        model, device, method = self._model, self._device, self._running.method
        names, said, filled = argument_names(model, method), list[str](), list[Stream]()
        for number, stream in enumerate(streams, 1):
            with _about_batch(number):
                on_device = Stream(read_batches(stream.steps, device), stream.carry)
                filled.append(with_first_values(on_device, names, lambda batch: afresh(batch).outputs, said))
        self.notes.update(said)

        def play(stream: Stream) -> PlayedStream:
            return PlayedStream(reference_for(model, device, self.notes, method, keeps_state=True), stream, names)

        return next(iter(filled[0].steps)), Mapped(play, filled)


def _untimed(reference: Reference, batch: Batch) -> Referred:
    """Its `call` would hold the batch in memory."""
    return reference(batch)._replace(call=tuple)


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
    return {how: list(by_batch.values()) for how, by_batch in comparisons.items()}


@contextmanager
def _about_batch(number: int, prefix: str = "") -> Iterator[None]:
    try:
        yield
    except CastplanError as error:
        raise CastplanError(f"{prefix}{error}", batch=number) from error
