"""Lets several files share one run of the FP32 model."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from castplan.inputs.samples import Batch
from castplan.inputs.spool import Mapped, Spool

T = TypeVar("T")


class KeptRuns:
    def __init__(self, is_on: bool) -> None:
        """A single file needs nothing kept, which saves the disk."""
        self.notes: set[str] = set()  # Those of the FP32 runs, which hold for every file.
        self._is_on, self._results = is_on, defaultdict[str, Spool[Any]](lambda: Spool(()))

    def of(self, kind: str, run: Callable[[Batch], T], batches: Sequence[Batch]) -> Sequence[T]:
        """The result for each batch, which is made when it is first asked for. They must be asked for in order."""
        kept = self._results[kind]

        def result(number: int) -> T:
            if number == len(kept):
                kept.append(run(batches[number]))
            return kept[number]

        return Mapped(result, range(len(batches))) if self._is_on else Mapped(run, batches)
