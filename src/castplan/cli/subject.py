"""The model and the samples that a command works on."""

import ctypes
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from torch import nn
from torch.export import ExportedProgram

from castplan.api.checking.reference import in_declared_dtypes
from castplan.base.errors import CastplanError
from castplan.base.files import check_destination
from castplan.cli.models import import_module, load_model
from castplan.cli.sample_files import read_samples, sample_paths
from castplan.torchlib.samples import Batch, read_batches
from castplan.torchlib.spool import Mapped


@dataclass(frozen=True)
class Subject:
    model: str
    samples: Sequence[Path]
    imports: Sequence[str]
    weights: Path | None
    device: str | None = None

    def load(self) -> tuple[nn.Module | ExportedProgram, Sequence[Batch]]:
        paths = sample_paths(self.samples)
        for name in self.imports:
            import_module(name)
        model, preprocessor = load_model(self.model, self.weights, self.device)
        batches = read_batches(read_samples(paths, preprocessor), None)
        return model, Mapped(in_declared_dtypes(model), batches) if isinstance(model, ExportedProgram) else batches

    def check_destinations(self, paths: Iterable[Path | None]) -> None:
        """Refuses a path that cannot be written or is in use. Call it before the slow steps."""
        inputs = (Path(self.model), *sample_paths(self.samples), *filter(None, [self.weights]))
        taken = {path.resolve() for path in inputs}
        for path in filter(None, paths):
            check_destination(path)
            if path.resolve() in taken:
                raise CastplanError(f"{path} is already an input or an output of this command. Choose another name.")
            taken.add(path.resolve())


@contextmanager
def stdout_reserved() -> Iterator[None]:
    """Send to standard error whatever the user's code prints, from Python, from C++ or from a child process."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)  # C keeps a buffer of its own
        os.dup2(saved, 1)
        os.close(saved)
