"""Times things against each other on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import torch

Name = TypeVar("Name", bound=Hashable)


def seconds_for(function: Callable[[], object], device: torch.device) -> float:
    _wait_for(device)
    start = time.perf_counter()
    function()
    _wait_for(device)
    return time.perf_counter() - start


def interleaved(
    functions: Mapping[Name, Callable[[], object]],
    device: torch.device,
    seconds: float,
    fewest_rounds: int = 5,
) -> dict[Name, list[float]]:
    """Run each in turn, round after round, so that a slow spell of the machine falls on all alike."""
    times: dict[Name, list[float]] = {name: [] for name in functions}
    order = list(functions)
    for name in order:
        functions[name]()  # the first call compiles kernels and faults pages in
    rounds, deadline = 0, time.perf_counter() + seconds
    while rounds < fewest_rounds or time.perf_counter() < deadline:
        for name in order:
            times[name].append(seconds_for(functions[name], device))
        order.append(order.pop(0))
        rounds += 1
    return times


def medians(times: Mapping[Name, list[float]]) -> dict[Name, float]:
    return {name: statistics.median(each) for name, each in times.items()}


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
