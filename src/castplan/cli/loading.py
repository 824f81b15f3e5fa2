"""Loads the model and the samples that a command works on."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram

from castplan.api.checking.reference import in_declared_dtypes
from castplan.base.errors import CastplanError
from castplan.capture.entries import method_entry
from castplan.capture.onnx_file import OnnxFile
from castplan.capture.streams import all_steps
from castplan.cli import sample_files
from castplan.cli.checkpoint_fit import check_unloaded
from castplan.cli.models import import_module, load_model
from castplan.cli.sample_files import Sample
from castplan.cli.streams import read_streams
from castplan.cli.subject import Subject
from castplan.cli.terminal import stdout_reserved
from castplan.inputs.samples import Batch, Stream, Streams, each_fitted, read_batches, read_samples
from castplan.inputs.sources import Source, Sourced
from castplan.inputs.spool import Mapped, Spool


class Loaded(NamedTuple):
    model: nn.Module | ExportedProgram | OnnxFile
    batches: Sequence[Batch] | Streams
    origins: Sequence[str]  # The file that each batch came from, with the line if that is text.


@contextmanager
def loaded(subject: Subject) -> Iterator[Loaded]:
    """Inside this block, an error about a batch names its file, and nothing reaches standard output."""
    origins: list[str] = []
    sources: list[list[Source]] = []
    above = _folders_above(subject.samples)

    def noting_origins(samples: Iterator[Sample]) -> Iterator[Any]:
        for sample in samples:
            origins.append(sample.origin)
            sources.append(
                [row._replace(origin=above.sub("", row.origin)) for row in sample.rows or [Source(sample.origin)]]
            )
            yield sample.batch

    try:
        with stdout_reserved():
            for name in subject.imports:
                import_module(name)
            model, preprocessor, unloaded, _ = load_model(subject)
            if subject.streaming:
                batches = read_samples(noting_origins(read_streams(subject, subject.streaming, model, preprocessor)))
            else:
                batches = read_batches(
                    noting_origins(sample_files.read_samples(subject.sample_files, preprocessor, subject.text)), None
                )
            if isinstance(model, nn.Module):
                _check_weights_are_loaded(subject, model, unloaded, batches)
            elif isinstance(model, ExportedProgram):
                batches = _in_dtypes_of(model, batches)
            if isinstance(batches, Streams):
                batches.sources = sources
            yield Loaded(model, batches if isinstance(batches, Streams) else Sourced(batches, sources), origins)
    except CastplanError as error:
        if error.batch is None:
            raise
        raise type(error)(f"{error}\nBatch {error.batch} is {origins[error.batch - 1]}.") from error


def _check_weights_are_loaded(
    subject: Subject, model: nn.Module, unloaded: Collection[str], batches: Sequence[Batch] | Streams
) -> None:
    is_forward = subject.method is None or isinstance(model, torch.jit.ScriptModule)
    called = model if is_forward else method_entry(model, str(subject.method), None)
    check_unloaded(subject.model, called, unloaded, all_steps(batches) if isinstance(batches, Streams) else batches)


def _in_dtypes_of(program: ExportedProgram, batches: Sequence[Batch] | Streams) -> Sequence[Batch] | Streams:
    fitted = in_declared_dtypes(program)
    if isinstance(batches, Streams):
        return Streams(Stream(Mapped(fitted, all_steps([stream])), stream.carry) for stream in batches)
    return Spool(each_fitted(batches, fitted))


def _folders_above(samples: Sequence[Path]) -> re.Pattern[str]:
    """It matches where the samples lie, in an origin. People pass reports around, so those leave it out."""
    folders = sorted({os.path.join(path.parent, "") for path in samples}, key=len, reverse=True)
    return re.compile(rf"(?:^|(?<= of ))(?:{'|'.join(map(re.escape, folders))})")
