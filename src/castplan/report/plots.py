"""Lays out the page's plots. A series is one SVG path, however many ops it has."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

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
