"""What each runtime implements: one loaded file, which can be run and timed."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..base.errors import CastplanError

Options = dict[str, Any]
Input = tuple[str, str | None, bool]  # its name or "", its dtype's name if that is declared, and whether it is optional

_SHORT_ROUND = 0.03  # A short call is repeated for this many seconds.
_LONG_CALL = 0.3  # Waking threads and refilling caches is a negligible part of this many seconds.


class UnsupportedFileError(CastplanError):
    """The file is sound, but this runtime cannot run its kind. Other runtimes may still verify it."""


class BaseSession:
    """A subclass loads the file in `__init__(path, options)`, and defines `inputs` and `bind`."""

    first_overflow: str | None = None  # set by a runtime that can tell which node overflowed first
    has_state = False  # set by a runtime whose file keeps a cache between calls

    def inputs(self) -> list[Input] | None:
        """What the file declares that it takes, as a flat list, or None if it does not say."""
        raise NotImplementedError

    def settings(self) -> list[str]:
        """The keyword arguments that the file takes besides `inputs()`, such as a rate or a flag."""
        return []

    def shapes(self) -> list[list[int | None]]:
        """The sizes of each input, with None for a free one. Only the runtimes of folders need this."""
        raise NotImplementedError

    def reset(self) -> None:
        """Empties the cache that the file keeps."""

    def runs_on(self) -> str:
        """The kind of device that really does the work."""
        return "cpu"

    def low_arithmetic(self) -> list[str]:
        """The names of the low dtypes in which the device really computes, in this runtime."""
        return []

    def bind(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
        """A function that makes this call. Work that is not to be timed is done before it is returned."""
        raise NotImplementedError

    def arrange(self, inputs: list[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The positional and keyword arguments of a call, given one value for each of `inputs()`."""
        return inputs, {}

    def run(self, *call: Any) -> Any:
        """The outputs, in nothing but tuples, lists and dicts."""
        return self.bind(*call)()

    def time(self, *call: Any) -> float:
        return seconds_per_call(self.bind(*call))

    def least_time(self, *call: Any) -> float:
        return least_seconds(self.bind(*call))


def least_seconds(function: Callable[[], object]) -> float:
    """The best time of a short call, which is repeated until other threads have stopped spinning."""
    times, deadline = list[float](), time.perf_counter() + _SHORT_ROUND
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def seconds_per_call(function: Callable[[], object], calls: int = 3) -> float:
    """One round of timing: the median of a few calls, or a single long one."""

    def one_call() -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    time.sleep(0.05)  # The threads of the runtime that was timed last keep spinning for a while.
    first = one_call()  # This call wakes our own threads and refills the caches.
    return first if first > _LONG_CALL else statistics.median(one_call() for _ in range(calls))
