"""Refuses a float16 backward pass whose gradients underflow because nothing scaled the loss."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakValueDictionary

import torch

from castplan.base.errors import CastplanError
from castplan.contracts.terms import floats_in
from castplan.eager._compat import after_backward, backward_pass_number, has_readable_values, without_modes
from castplan.torchlib._compat import constant_while_tracing
from castplan.torchlib.tracing import wrap_graph

_SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal
_STEP = 2.0**-24  # Below its smallest normal number, float16 has only the multiples of this.
_ROUNDING = _STEP / math.sqrt(12)  # The root mean square of the error that rounding to those steps adds.
_MOST_LOST_IN_ALL = 2.5e-2  # Half of the default gradient_tolerance, since the errors of layers add up.
_MOST_LOST_IN_ONE = 0.2  # Such a gradient has little more than its last bit left.
_SCALED_BY_HAND = 1.0  # Gradients this large leave no room for a GradScaler's first scale, so they have one already.
_MOST_BLANK_PASSES = 1  # A first loss may truly have no gradient. When the next has none either, they are being lost.


@dataclass
class History:
    """The backward passes of one model that have given only zeros. It is None once any has given more."""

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


def _nodes_of(result: Any) -> Iterator[Any]:
    with without_modes():
        nodes = [result.grad_fn] if isinstance(result, torch.Tensor) else [x.grad_fn for x in floats_in(result)]
    return filter(None, dict.fromkeys(nodes))


class _Pass:
    """The sizes of one backward pass's gradients. They stay on the device until the pass ends."""

    def __init__(self, starts_low: bool) -> None:
        self.starts_low = starts_low  # Whether the first gradient was rounded before it could be seen.
        self.low: list[torch.Tensor] = []  # Each holds a gradient's norm and its number of elements that are not zero.
        self.wide: list[torch.Tensor] = []  # Each holds a gradient's peak.
        self.history: History | None = None

    def judge(self) -> None:
        low, peaks = _read(self.low), _read(self.wide)
        if _is_lost(low, peaks) or self._is_blank_again(low):
            raise CastplanError(
                "The gradients are too small for float16, and nothing scales the loss, so they have lost their digits "
                "or become zero. Use a GradScaler, as in scaler.scale(loss).backward(), or train in bfloat16."
            )

    def _is_blank_again(self, low: Sequence[Sequence[float]]) -> bool:
        """A loss that is computed outside the block shows no FP32 gradient to go by."""
        if self.history is None or self.history.blank_passes is None:
            return False
        if any(norm for norm, _ in low):
            self.history.blank_passes = None
            return False
        self.history.blank_passes += self.starts_low
        return self.starts_low and self.history.blank_passes > _MOST_BLANK_PASSES


_passes: WeakValueDictionary[int, _Pass] = WeakValueDictionary()


def _record(scalings: int, is_low: bool, history: History | None, gradients: Sequence[torch.Tensor | None]) -> None:
    if scalings != _Scalings.count:
        return
    if (current := _passes.get(backward_pass_number())) is None:
        current = _passes[backward_pass_number()] = _Pass(is_low)
        after_backward(current.judge)
    current.history = history or current.history
    with without_modes(), torch.no_grad():
        for gradient in gradients:
            if gradient is None or not has_readable_values(gradient) or not gradient.numel():
                continue
            if is_low:
                norm = torch.linalg.vector_norm(gradient.float())
                current.low.append(torch.stack([norm, torch.count_nonzero(gradient).float()]))
            else:
                current.wide.append(torch.linalg.vector_norm(gradient.float(), math.inf))


def _record_graph(scalings: int, of_inputs: Sequence[Any], of_results: Sequence[Any]) -> None:
    if scalings == _Scalings.count:
        # A bias's gradient may be mere noise.
        _record(scalings, True, None, [gradient for gradient in floats_in(of_inputs) if gradient.dim() > 1])
        _record(scalings, True, None, [gradient.half() for gradient in floats_in(of_results) if gradient.dim()])
        _record(scalings, False, None, of_results)


def _read(sizes: Sequence[torch.Tensor]) -> list[Any]:
    """With one wait for the device."""
    with without_modes():
        return torch.stack([size.to(sizes[0].device) for size in sizes]).tolist() if sizes else []


def _is_lost(low: Sequence[Sequence[float]], peaks: Sequence[float]) -> bool:
    norm, count = math.hypot(*(norm for norm, _ in low)), sum(count for _, count in low)
    if not low or not math.isfinite(norm):
        return False
    if not norm:
        return any(0 < peak < _SMALLEST_NORMAL for peak in peaks)
    if _ROUNDING * math.sqrt(count) > _MOST_LOST_IN_ALL * norm:
        return True
    if any(norm > _SCALED_BY_HAND * math.sqrt(count) for norm, count in low):
        return False
    has_vanished = any(not norm for norm, _ in low) and any(0 < peak < _STEP for peak in peaks)
    return has_vanished or any(_ROUNDING * math.sqrt(count) > _MOST_LOST_IN_ONE * norm for norm, count in low)
