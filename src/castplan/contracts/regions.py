"""Runs the body of a contract or a pin: with autocast off, forward and backward, and marked for `convert`."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.traceback import annotate

from castplan.contracts.terms import floats_in
from castplan.contracts.traces import traced_beyond_autocast
from castplan.process._compat import (
    autocast_disabled,
    autocast_is_on,
    compile_backward_without_autocast,
    next_sequence_number,
    sequence_number_of,
)

# An exported node's meta["custom"] maps these keys to the name of whatever declared the region.
PINNED = "castplan_keep_fp32"
FP32_ONLY = "castplan_fp32_contract"
ACCEPTS_LOW = "castplan_low_contract"
CUSTOM_FWD = "castplan_custom_fwd"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.depth = 0  # torch.compile guards on whether an attribute exists, so it does from the start.


_thread = _Thread()


def is_inside_region() -> bool:
    """A plan in eager mode lowers nothing here."""
    return _thread.depth > 0


@contextmanager
def plans_suspended() -> Iterator[None]:
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1


def run_region(mark: str, name: str, body: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        tensors = floats_in((args, kwargs))
        device = tensors[0].device.type if tensors and not tensors[0].is_meta else "cpu"
        if torch.is_autocast_enabled(device) and torch.is_grad_enabled():
            compile_backward_without_autocast()
        with annotate({mark: name}), plans_suspended():
            if mark == ACCEPTS_LOW and not torch.is_autocast_enabled(device):
                return body(*args, **kwargs)
            with torch.autocast(device, enabled=False):
                return body(*args, **kwargs)
    return run_eagerly(body, args, kwargs)


def run_eagerly(body: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    guards_backward, start = autocast_is_on() and torch.is_grad_enabled(), next_sequence_number()
    with plans_suspended(), autocast_disabled():
        result = traced_beyond_autocast(body, args, kwargs) if torch.jit.is_tracing() else body(*args, **kwargs)
    if guards_backward and not torch.jit.is_tracing():
        _guard_backward(floats_in(result), range(start, next_sequence_number()))
    return result


def _guard_backward(results: Iterable[torch.Tensor], made_here: range) -> None:
    """`backward()` may be called inside the autocast block, and autocast would then lower these nodes' ops."""
    pending, seen = [result.grad_fn for result in results], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and sequence_number_of(node) in made_here:
            seen.add(node)
            node.register_prehook(turn_autocast_off)
            pending += [following for following, _ in node.next_functions]


def turn_autocast_off(gradients: Any) -> None:
    """A pre-hook for an autograd node. The engine restores the thread's state after each node."""
    for gradient in floats_in(gradients):
        if torch.amp.is_autocast_available(gradient.device.type):
            torch.set_autocast_enabled(gradient.device.type, False)
