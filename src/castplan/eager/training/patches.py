"""Reaches the calls that no torch function mode sees. torch is patched only while some thread needs it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from castplan.process._compat import route_opaque_calls, wrap_checkpointed_functions

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
Route = Callable[[Callable[..., Any], Any, dict[str, Any]], Any]


class SharedPatch:
    def __init__(self, apply: Callable[[], Callable[[], None]]) -> None:
        """`apply` makes the patch, and returns a function that undoes it."""
        self._apply, self._lock, self._users = apply, threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo = self._apply()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo()


class _Thread(threading.local):
    wraps: tuple[Wrap, ...] = ()
    route: Route | None = None


def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    for wrap in dict.fromkeys(reversed(_thread.wraps)):
        function = wrap(function)
    return function


def _routed(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs) if _thread.route is None else _thread.route(function, args, kwargs)


_thread = _Thread()
_opaque_calls = SharedPatch(lambda: route_opaque_calls(_routed))
_checkpoints = SharedPatch(lambda: wrap_checkpointed_functions(_wrapped))


@contextmanager
def carried_into_checkpoints(wrap: Wrap) -> Iterator[None]:
    """A checkpointed function runs again during backward, outside the block and perhaps in another thread.

    torch restores its own autocast there, and has no hook for anyone else's.
    """
    outer, _thread.wraps = _thread.wraps, (*_thread.wraps, wrap)
    try:
        with _checkpoints:
            yield
    finally:
        _thread.wraps = outer


@contextmanager
def opaque_calls_through(route: Route) -> Iterator[None]:
    """This thread's calls of TorchScript functions and of users' autograd Functions are made by `route`."""
    outer, _thread.route = _thread.route, route
    try:
        with _opaque_calls:
            yield
    finally:
        _thread.route = outer
