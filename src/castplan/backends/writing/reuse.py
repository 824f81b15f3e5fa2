"""A file that the search wrote and verified. `save` copies it, since writing and verifying it again takes long."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from castplan.backends.writing.formats import Format
from castplan.backends.writing.job import Job, Written
from castplan.base.scratch import Scratch
from castplan.weights.store import writes_to_any_weight


@dataclass(frozen=True)
class Draft:
    folder: Scratch
    path: Path
    written: Written
    device: torch.device
    module: torch.nn.Module | None = None  # The result that it stands for,
    writes: Sequence[int] = ()  # as long as its weights are in this state.

    def __reduce__(self) -> Any:
        """A copy of a result cannot take the temporary folder along."""
        return type(None), ()

    def stands_for(self, job: Job[Any], format: Format) -> bool:
        """Whether a copy of this draft can take the place of the file that the job would write."""
        written = self.written
        # An ONNX file holds the name of its file of weights, and a twin with fixed noise has cases of its own.
        is_movable = not (written.state or written.stand_in) and (format.needs_its_suffix or not written.companions)
        is_same = job.source.module is self.module and job.device == self.device
        return is_movable and is_same and writes_to_any_weight(job.source.module) == self.writes and self.path.exists()

    def copied(self, job: Job[Any]) -> Written:
        if self.path.is_dir():
            shutil.copytree(self.path, job.path, symlinks=True, dirs_exist_ok=True, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(self.path, job.path)
        sides: Mapping[Path, Path] = {side: job.path.with_suffix(side.suffix) for side in self.written.companions}
        notes = self.written.notes
        for old, new in sides.items():
            shutil.copyfile(old, new)
            notes = [note.replace(old.name, new.name) for note in notes]
        cases = [*job.cases, *(case for case in self.written.cases if not case.is_sample)]
        return replace(self.written, cases=cases, notes=notes, companions=list(sides.values()))
