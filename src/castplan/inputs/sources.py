"""Where each sample came from, so that a report can name it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from castplan.inputs.samples import Batch, Streams
from castplan.inputs.spool import Mapped

_ROWS_IN_A_BATCH = 16
_FEWEST_BATCHES = 4  # One of four is kept out of calibration.

T = TypeVar("T")


class Source(NamedTuple):
    """One row of a batch, or a whole batch."""

    origin: str  # Such as "row 7 of export.csv". People pass reports around, so it has no absolute path.
    texts: tuple[str, ...] = ()  # Its text, or the two of a pair.
    is_repeat: bool = False  # Whether it repeats other samples, and so is not counted as one.


Sources = Sequence[Sequence[Source]]  # For each batch.


class Sourced(Mapped[Batch]):
    """Batches that were read, with the sources of each."""

    def __init__(self, batches: Sequence[Batch], sources: Sources) -> None:
        super().__init__(lambda batch: batch, batches)
        self.sources = sources


def sources_of(given: Sequence[Any]) -> Sources | None:
    """`given` has the samples of each method. Only those of a single method can have known sources."""
    samples = given[0] if len(given) == 1 else None
    if isinstance(samples, list | tuple) and samples and all(isinstance(text, str) for text in samples):
        return [[Source(f"text {number}", (text,))] for number, text in enumerate(samples, 1)]
    return samples.sources if isinstance(samples, Sourced | Streams) else None


def in_batches(rows: Sequence[T]) -> list[Sequence[T]]:
    size = max(1, min(_ROWS_IN_A_BATCH, len(rows) // _FEWEST_BATCHES))
    return [rows[start : start + size] for start in range(0, len(rows), size)]
