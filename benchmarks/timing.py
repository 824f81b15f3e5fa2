"""The one way to time. Rivals take turns, so that a slow spell of the machine falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")
Timer = Callable[[], float]

_PAUSE = 0.05  # The threads of the runtime that ran last keep spinning for about this many seconds.
_LONG_CALL = 0.3  # Waking threads and refilling caches is a negligible part of this many seconds.
_TURN = 0.06  # A short call is repeated for this many seconds.


def timed(function: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def timer(call: Callable[[], object]) -> Timer:
    """A turn is one long call, or the median of several short ones after one that warms up."""

    def turn() -> float:
        time.sleep(_PAUSE)
        if (first := timed(call)[1]) > _LONG_CALL:
            return first
        return statistics.median(timed(call)[1] for _ in range(max(2, round(_TURN / first))))

    return turn


def race(timers: Mapping[str, Timer], rounds: int) -> dict[str, list[float]]:
    """Each rival's seconds in each round. The order turns, so that none always follows the same one."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    order = list(timers)
    for _ in range(rounds):
        for name in order:
            times[name].append(round(timers[name](), 10))
        order.append(order.pop(0))
    return times


def speed(own: Sequence[float], other: Sequence[float]) -> float:
    """The median of each round's ratio. Above 1, `own` is the faster."""
    return statistics.median(_ratios(own, other))


def speed_with_quartiles(own: Sequence[float], other: Sequence[float]) -> str:
    ratios = _ratios(own, other)
    low, middle, high = statistics.quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def _ratios(own: Sequence[float], other: Sequence[float]) -> list[float]:
    return [theirs / ours for ours, theirs in zip(own, other, strict=True)]
