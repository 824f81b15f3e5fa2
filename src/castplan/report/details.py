"""What only the HTML page shows. Ops are numbered as in the plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from castplan.core.plan import Decision


class OpRange(NamedTuple):
    decision: Decision
    peak: float | None  # The largest finite magnitude of its results in FP32.


class NotMeasured(NamedTuple):
    why: str


class Baseline(NamedTuple):
    error: float
    weight_bytes: int
    lowered_share: float


class Prevented(NamedTuple):
    """The model's error with these ops low and unscaled, and all else as planned; or why there is no figure."""

    ops: tuple[int, ...]
    error: float | str


@dataclass(frozen=True)
class Measured:
    batches: int
    emulated_baselines: bool
    error: float  # The plan's own error, emulated on these batches, to compare with `prevented`.
    baselines: Mapping[str, Baseline | NotMeasured]
    depth: Mapping[int, float]  # The relative L2 error of each op's result.
    depth_all_low: Mapping[int, float]  # The same with no pins and no scales.
    prevented: Sequence[Prevented]


class Details:
    """Holds the costly measurements once they have been asked for."""

    def __init__(
        self,
        title: str = "",
        ops: Sequence[OpRange] = (),
        source: Callable[[], Measured | NotMeasured] | Measured | NotMeasured | None = None,
    ) -> None:
        self.title, self.ops = title, ops
        self._source = source or NotMeasured("This report has no link to an FP32 model with one method.")

    def measured(self) -> Measured | NotMeasured:
        if callable(self._source):
            self._source = self._source()
        return self._source

    def __reduce__(self) -> Any:
        """A copy cannot take the link to the model along."""
        unlinked = NotMeasured("This report is a copy, with no link to the FP32 model.")
        return Details, (self.title, self.ops, unlinked if callable(self._source) else self._source)
