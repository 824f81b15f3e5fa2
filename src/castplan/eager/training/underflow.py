"""Refuses a float16 backward pass whose gradients underflow because nothing scaled the loss."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any, NamedTuple, TypeGuard
from weakref import WeakValueDictionary

import torch

from castplan.base.errors import CastplanError
from castplan.contracts.terms import floats_in
from castplan.eager._compat import after_backward, backward_pass_number, without_modes
from castplan.process._compat import constant_while_tracing
from castplan.process.readable import has_readable_values
from castplan.process.tracing import wrap_graph

_SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal
_STEP = 2.0**-24  # Below its smallest normal number, float16 has only the multiples of this.
_ROUNDING = _STEP / math.sqrt(12)  # The root mean square of the error that rounding to those steps adds.
_MOST_LOST_IN_ALL = 1.25e-2  # A quarter of the default gradient_tolerance, since the errors of layers add up.
_MOST_LOST_BEFORE_A_NORM = 4e-2  # All the layers below inherit it, and add errors of their own.
_MOST_LOST_IN_ONE = 0.2  # Such a gradient has little more than its last bit left.
_SCALED_BY_HAND = 1.0  # Gradients this large leave no room for a GradScaler's first scale, so they have one already.
# A norm whose input gets less than this share of its gradient has cancelled it, as it does that of a plain sum.
_CANCELLED = 1e-3
NORMS = frozenset(f"aten::{name}" for name in "layer_norm rms_norm group_norm instance_norm batch_norm softmax".split())
_MOST_BLANK_PASSES = 1  # A first loss may truly have no gradient. When the next has none either, they are being lost.


@dataclass
class History:
    """Counts a model's backward passes that have given only zeros. The count is None once any has given more."""

    blank_passes: int | None = 0


class _Scalings:
    """Counts the losses that have been scaled. A pass whose loss was scaled is left to its scaler."""

    count = 0
    at_last_forward = 0


def note_scaling() -> None:
    _Scalings.count += 1


@cache
def _listen_to_scalers() -> None:
    """The loss is scaled after the block has ended, and torch has no hook for that."""

    def counted(scale: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(scale)
        def scale_and_count(self: Any, outputs: Any) -> Any:
            if self.is_enabled():
                note_scaling()
            return scale(self, outputs)

        return scale_and_count

    scalers: list[Any] = [torch.amp.GradScaler]
    for scaler in scalers:
        scalers += scaler.__subclasses__()
        if "scale" in vars(scaler):
            scaler.scale = counted(scaler.scale)


def watch_low(result: Any, history: History | None = None) -> None:
    """`result` is float16, and so will its gradient be."""
    _listen_to_scalers()
    if backward_pass_number() < 0:  # A checkpoint recomputes after the loss was scaled.
        _Scalings.at_last_forward = _Scalings.count
    for node in _nodes_of(result):
        node.register_prehook(partial(_record, _Scalings.at_last_forward, True, history))


def watch_wide(result: Any) -> None:
    """`result` is FP32 and comes from float16. Its gradient tells zeros that are true from zeros that underflowed."""
    for node in _nodes_of(result):
        node.register_prehook(partial(_record, _Scalings.at_last_forward, False, None))


def watch_norm(name: str, result: Any) -> None:
    """A loss may not depend on the input of a norm. What comes before it then has no gradient to lose."""
    for node in _nodes_of(result):
        node.register_hook(partial(_record_norm, _Scalings.at_last_forward, name))


@constant_while_tracing
def watch_this_graph() -> None:
    wrap_graph(_watched)


def _watched(graph: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled backward is one node, so its gradients are seen only as they enter and leave."""

    def run(*args: Any) -> Any:
        results = graph(*args)
        _listen_to_scalers()
        for node in _nodes_of(results):
            node.register_hook(partial(_record_graph, _Scalings.count))
        return results

    return run


def _nodes_of(result: Any) -> Iterable[Any]:
    with without_modes():
        if type(result) is torch.Tensor:
            return () if (node := result.grad_fn) is None else (node,)
        return {tensor.grad_fn for tensor in floats_in(result)} - {None}


class _Size(NamedTuple):
    """A gradient's norm, and the norm of the error that rounding it to float16's smallest steps gives."""

    norm: float
    noise: float

    @property
    def error(self) -> float:
        return self.noise / self.norm if self.norm else 0.0


def _measured(gradient: torch.Tensor) -> torch.Tensor:
    """The two numbers of a `_Size`. They stay on the device until the pass ends."""
    norm = torch.linalg.vector_norm(gradient, dtype=torch.promote_types(gradient.dtype, torch.float32))
    return torch.stack([norm.float(), torch.count_nonzero(gradient).float()])


def _sizes(measured: Sequence[torch.Tensor]) -> list[_Size]:
    return [_Size(norm, _ROUNDING * math.sqrt(count)) for norm, count in _read(measured)]


def _read(tensors: Sequence[torch.Tensor]) -> list[Any]:
    with without_modes():
        return torch.stack([tensor.to(tensors[0].device) for tensor in tensors]).tolist() if tensors else []


class _Pass:
    """What one backward pass has shown of its gradients, in the order in which it made them."""

    def __init__(self, starts_low: bool) -> None:
        self.starts_low = starts_low  # Whether the first gradient was rounded before it could be seen.
        self.history: History | None = None
        self.low: list[torch.Tensor] = []
        self.wide_peaks: list[torch.Tensor] = []
        self.given_to_norms: list[torch.Tensor] = []
        self.passed_by_norms: list[torch.Tensor] = []
        self.lows_before_norms: list[int] = []

    def judge(self) -> None:
        low, amplified = _sizes(self.low), []
        norms = zip(self.lows_before_norms, _sizes(self.given_to_norms), _sizes(self.passed_by_norms), strict=True)
        for lows_before, given, passed in norms:
            if passed.norm < _CANCELLED * given.norm:
                low = low[:lows_before]
                break
            if lows_before and passed.norm > given.norm:  # The gradient grows, and keeps its error.
                amplified.append(given)
        if _is_lost(low, amplified, _read(self.wide_peaks)) or self._is_blank_again(low):
            raise CastplanError(
                "The gradients are too small for float16, and nothing scales the loss, so they have lost their digits "
                "or become zero. Use a GradScaler, as in scaler.scale(loss).backward(), or train in bfloat16."
            )

    def _is_blank_again(self, low: Sequence[_Size]) -> bool:
        """A loss that is computed outside the block shows no FP32 gradient to go by."""
        if self.history is None or self.history.blank_passes is None:
            return False
        if any(size.norm for size in low):
            self.history.blank_passes = None
            return False
        self.history.blank_passes += self.starts_low
        return self.starts_low and self.history.blank_passes > _MOST_BLANK_PASSES


def _is_lost(low: Sequence[_Size], amplified: Sequence[_Size], wide_peaks: Sequence[float]) -> bool:
    if not low or not all(math.isfinite(size.norm) for size in low):
        return False
    errors = [size.error for size in low if size.norm]
    if not errors:
        return any(0 < peak < _SMALLEST_NORMAL for peak in wide_peaks)
    together = _Size(*(math.hypot(*numbers) for numbers in zip(*low, strict=True)))
    if max(together.error, statistics.median(errors)) > _MOST_LOST_IN_ALL:
        return True
    if min(errors) < _ROUNDING / _SCALED_BY_HAND:
        return False
    has_vanished = len(errors) < len(low) and any(0 < peak < _STEP for peak in wide_peaks)
    is_spread = any(size.error > _MOST_LOST_BEFORE_A_NORM for size in amplified)
    return has_vanished or is_spread or max(errors) > _MOST_LOST_IN_ONE


_passes: WeakValueDictionary[int, _Pass] = WeakValueDictionary()


def _running_pass(starts_low: bool) -> _Pass:
    if (current := _passes.get(backward_pass_number())) is None:
        current = _passes[backward_pass_number()] = _Pass(starts_low)
        after_backward(current.judge)
    return current


def _is_readable(gradient: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    return (
        gradient is not None and has_readable_values(gradient) and gradient.is_floating_point() and gradient.numel() > 0
    )


def _record(scalings: int, is_low: bool, history: History | None, gradients: Sequence[torch.Tensor | None]) -> None:
    if scalings != _Scalings.count:
        return
    current = _running_pass(is_low)
    current.history = history or current.history
    with without_modes(), torch.no_grad():
        for gradient in filter(_is_readable, gradients):
            if is_low:
                current.low.append(_measured(gradient))
            else:
                current.wide_peaks.append(gradient.abs().amax().float())


def _record_norm(scalings: int, name: str, of_inputs: Sequence[Any], of_results: Sequence[Any]) -> None:
    if scalings != _Scalings.count:
        return
    current = _running_pass(starts_low=False)
    if name == "aten::softmax" and current.low:  # It is attention's, which other paths go around.
        return
    with without_modes(), torch.no_grad():
        if _is_readable(of_inputs[0]) and _is_readable(of_results[0]):
            current.given_to_norms.append(_measured(of_results[0]))
            current.passed_by_norms.append(_measured(of_inputs[0]))
            current.lows_before_norms.append(len(current.low))


def _record_graph(scalings: int, of_inputs: Sequence[Any], of_results: Sequence[Any]) -> None:
    """A compiled graph's gradients are judged as one, since nothing here tells mere noise from a lost gradient."""
    if scalings != _Scalings.count:
        return
    _record(scalings, False, None, of_results)
    with without_modes(), torch.no_grad():
        entering = [gradient.half() for gradient in filter(_is_readable, of_results) if gradient.dim()]
        measured = [_measured(gradient) for gradient in (*entering, *filter(_is_readable, of_inputs))]
        if measured:
            norms, counts = torch.stack([part.to(measured[0].device) for part in measured]).unbind(1)
            _running_pass(starts_low=False).low.append(torch.stack([norms.norm(), counts.sum()]))
