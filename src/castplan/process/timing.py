"""Times things against each other on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import TypeVar

import torch

from castplan.process import timing_cache

Name = TypeVar("Name", bound=Hashable)
_MOST_EXTRA_ROUNDS, _SAME_TIME = 4, 1.15


def seconds_for(function: Callable[[], object], device: torch.device) -> float:
    _wait_for(device)
    start = time.perf_counter()
    function()
    _wait_for(device)
    return time.perf_counter() - start


def in_rounds(
    timers: Mapping[Name, Callable[[], float]], seconds: float, fewest_rounds: int
) -> dict[Name, list[float]]:
    """Ask each timer in turn, round after round, so that a slow spell of the machine falls on all alike."""
    times: dict[Name, list[float]] = {name: [] for name in timers}
    order = list(timers)
    rounds, deadline = 0, time.perf_counter() + seconds
    while rounds < fewest_rounds or time.perf_counter() < deadline:
        for name in order:
            times[name].append(timers[name]())
        order.append(order.pop(0))
        rounds += 1
    return times


def interleaved(
    functions: Mapping[Name, Callable[[], object]], device: torch.device, seconds: float, fewest_rounds: int = 5
) -> dict[Name, list[float]]:
    for function in functions.values():
        function()  # The first call compiles kernels and faults pages in.
    timers = {name: partial(seconds_for, function, device) for name, function in functions.items()}
    return in_rounds(timers, seconds, fewest_rounds)


def medians(times: Mapping[Name, list[float]]) -> dict[Name, float]:
    return {name: statistics.median(turns) for name, turns in times.items()}


class Clock:
    """All that the tuner knows about speed, so that a test can put the clock of another machine in its place."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def once(self, function: Callable[[], object]) -> float:
        return seconds_for(function, self.device)

    def compare(self, functions: Mapping[Name, Callable[[], object]], seconds: float, rounds: int) -> dict[Name, float]:
        """The median time of each, from at least this many seconds and rounds."""
        return medians(interleaved(functions, self.device, seconds, rounds))

    def compare_timers(
        self, timers: Mapping[Name, Callable[[], float]], seconds: float, rounds: int
    ) -> dict[Name, float]:
        """The same for work that is timed elsewhere, such as in another process."""
        return medians(in_rounds(timers, seconds, rounds))

    def least_of(self, timers: Mapping[Name, Callable[[], float]]) -> dict[Name, float]:
        """For times that will be kept, so the rounds go on until each timer has shown its best twice."""
        times = in_rounds(timers, 0, 2)
        for _ in range(_MOST_EXTRA_ROUNDS):
            if all(second <= _SAME_TIME * best for best, second, *_ in map(sorted, times.values())):
                break
            times = {name: [*times[name], timer()] for name, timer in timers.items()}
        return {name: min(own) for name, own in times.items()}

    def remembered(
        self, key: object, names: Collection[str], measure: Callable[[], Mapping[str, float]]
    ) -> Mapping[str, float]:
        return timing_cache.remembered(key, names, measure)

    def fast_dtypes(self, ask: Callable[[], list[str]]) -> list[str]:
        """The low dtypes that a runtime says it computes in on this machine."""
        return ask()


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
