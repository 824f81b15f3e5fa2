"""Loads the model and the samples that a command works on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn
from torch.export import ExportedProgram

from castplan.api.checking.reference import in_declared_dtypes
from castplan.base.errors import CastplanError
from castplan.cli.checkpoint_fit import check_unloaded
from castplan.cli.models import import_module, load_model
from castplan.cli.sample_files import Sample, read_samples
from castplan.cli.subject import Subject
from castplan.cli.terminal import stdout_reserved
from castplan.torchlib.samples import Batch, each_fitted, read_batches
from castplan.torchlib.spool import Spool


class Loaded(NamedTuple):
    model: nn.Module | ExportedProgram
    batches: Sequence[Batch]
    origins: Sequence[str]  # The file that each batch came from, with the line if that is text.


@contextmanager
def loaded(subject: Subject) -> Iterator[Loaded]:
    """Inside this block, an error about a batch names its file, and nothing reaches standard output."""
    origins: list[str] = []

    def noting_origins(samples: Iterator[Sample]) -> Iterator[Any]:
        for origin, sample in samples:
            origins.append(origin)
            yield sample

    try:
        with stdout_reserved():
            for name in subject.imports:
                import_module(name)
            model, preprocessor, unloaded = load_model(subject)
            batches = read_batches(noting_origins(read_samples(subject.sample_files, preprocessor)), None)
            if isinstance(model, ExportedProgram):
                batches = Spool(each_fitted(batches, in_declared_dtypes(model)))
            else:
                check_unloaded(subject.model, model, unloaded, batches)
            yield Loaded(model, batches, origins)
    except CastplanError as error:
        if error.batch is None:
            raise
        raise type(error)(f"{error}\nBatch {error.batch} is {origins[error.batch - 1]}.") from error
