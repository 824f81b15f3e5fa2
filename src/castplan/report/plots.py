"""Lays out the page's plots. A series is one SVG path, however many ops it has."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

WIDTH, HEIGHT = 1000, 230
LEFT, RIGHT, TOP, BOTTOM = 52, 990, 24, 222
_OFF_SCALE = 8  # The row above the axis, for what is not finite or is far too large.
_MOST_TICKS = 8


@dataclass(frozen=True)
class Plot:
    """Op numbers against a logarithmic axis that runs from 10**least to 10**most."""

    ops: int
    least: int
    most: int

    def x(self, op: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * (op + 0.5) / self.ops, 1)

    def y(self, value: float) -> float:
        if value > 10.0**self.most:
            return _OFF_SCALE
        exponent = max(math.log10(value), self.least) if value else self.least
        return round(BOTTOM - (BOTTOM - TOP) * (exponent - self.least) / (self.most - self.least), 1)

    def dots(self, values: Mapping[int, float]) -> str:
        return "".join(f"M{self.x(op)} {self.y(value)}h0" for op, value in values.items())

    @property
    def dot_size(self) -> float:
        return 9 if self.ops < 60 else 5.5 if self.ops < 600 else 4 if self.ops < 3000 else 2.5

    @property
    def ticks(self) -> list[tuple[str, float]]:
        step = math.ceil((self.most - self.least) / _MOST_TICKS)
        exponents = (exponent for exponent in range(self.least, self.most + 1) if exponent % step == 0)
        labelled = [(f"1e{exponent}" if exponent else "1", self.y(10.0**exponent)) for exponent in exponents]
        return [*labelled, ("more", _OFF_SCALE)]


class Mark(NamedTuple):
    error: float
    value: float
    kind: str
    label: str


class Scatter:
    """A value, from zero up, against a logarithmic error. An error of 0 is at the left, and a failure at the right."""

    WIDTH, LEFT, RIGHT, BOTTOM = 490, 96, 440, 206
    _MARGIN = 22  # Between the ends of the error's axis and the columns for none and for a failure.
    _DECADES = 6

    def __init__(self, marks: Sequence[Mark], tolerance: float | None, written: Callable[[float], str]) -> None:
        self.marks, self.written = marks, written
        shown = (*(mark.error for mark in marks), tolerance or 0)
        errors = [error for error in shown if 0 < error < math.inf] or [1e-3]
        self._most = math.floor(math.log10(max(errors))) + 1
        self._least = max(math.floor(math.log10(min(errors))), self._most - self._DECADES)
        self._top = max(mark.value for mark in marks) or 1

    def x(self, error: float) -> float:
        if not 0 < error < math.inf:
            return self.RIGHT + self._MARGIN if error else self.LEFT - self._MARGIN
        share = max(math.log10(error) - self._least, 0) / (self._most - self._least)
        return round(self.LEFT + (self.RIGHT - self.LEFT) * share, 1)

    def y(self, value: float) -> float:
        return round(self.BOTTOM - (self.BOTTOM - TOP) * value / self._top, 1)

    @property
    def error_ticks(self) -> list[tuple[str, float]]:
        decades = (
            (f"1e{exponent}" if exponent else "1", self.x(10.0**exponent))
            for exponent in range(self._least, self._most + 1)
        )
        return [("0", self.x(0)), *decades]

    @property
    def value_ticks(self) -> list[tuple[str, float]]:
        return [(self.written(self._top * share), self.y(self._top * share)) for share in (0, 0.5, 1)]
