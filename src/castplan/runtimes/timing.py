"""Times files against each other, and against a model in this process."""

from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from castplan.base.log import log

Name = TypeVar("Name", bound=Hashable)


def interleaved_rounds(
    timers: Mapping[Name, Callable[[], float]], rounds: int = 9, seconds: float = 5.0
) -> dict[Name, list[float]]:
    """Ask each timer in turn for the seconds of one call, so that a slow spell of the machine falls on all alike.

    After three rounds it stops early if the answers add up to `seconds`. It reads no clock of its own.
    """
    times: dict[Name, list[float]] = {name: [] for name in timers}
    order = list(timers)
    for finished in range(rounds):
        if finished >= 3 and sum(map(sum, times.values())) >= seconds:
            break
        for name in order:
            times[name].append(timers[name]())
        order.append(order.pop(0))
    log.info("Seconds for one call, round by round: %s", times)
    return times
