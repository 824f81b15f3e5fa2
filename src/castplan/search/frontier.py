"""What other tolerances would give."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Point:
    error: float
    speedup: float | None  # Over FP32 in the target's runtime. It is None for a target that is not timed.
    weight_bytes: int
    is_verified: bool = False  # If not, it is predicted from the measurements of the parts.

    def beats(self, other: "Point") -> bool:
        is_as_fast = self.speedup is None or other.speedup is None or self.speedup >= other.speedup
        return self.error <= other.error and self.weight_bytes <= other.weight_bytes and is_as_fast


def unbeaten(chosen: Point, others: Iterable[Point]) -> tuple[Point, ...]:
    """From the least error to the most. A prediction gives way to what was measured."""
    kept = [chosen]
    for point in sorted(others, key=lambda point: (point.error, -(point.speedup or 0), point.weight_bytes)):
        if not point.beats(chosen) and not any(other.beats(point) for other in kept):
            kept.append(point)
    return tuple(sorted(kept, key=lambda point: point.error))
