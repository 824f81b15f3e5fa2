"""Training with no plan: `torch.autocast`, with the rule table on top of its own lists."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from castplan.contracts.terms import LOW
from castplan.eager.training.casts import Narrowing
from castplan.eager.training.mixed import are_mixed, call_opaque, write
from castplan.eager.training.patches import carried_into_checkpoints, opaque_calls_through
from castplan.eager.training.treatments import (
    Treatment,
    call_with,
    call_within,
    is_aten_operator,
    may_stay_low,
    operands_of,
    treatment_of,
)
from castplan.eager.training.underflow import NORMS, History
from castplan.models.calls import ATTENTION_LAYER
from castplan.process._compat import body_of
from castplan.process.tracing import only_inlined, traceable

_ATTENTION_BODY = body_of(ATTENTION_LAYER)
_LEFT = (Treatment.LEAVE, Treatment.CASTS, Treatment.BATCH_NORM)


class RuleMode(TorchFunctionMode):
    """It acts only where autocast is on, so pins, contracts and the author's own regions turn it off."""

    def __init__(self, history: History | None) -> None:
        super().__init__()
        self.narrowing = Narrowing(history)

    @only_inlined
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, kwargs = traceable(function), kwargs or {}
        if function is ATTENTION_LAYER:
            with self:
                return _ATTENTION_BODY(*args, **kwargs)
        name, treatment = treatment_of(function)
        if treatment == Treatment.CALLS:
            return call_within(self, function, args, kwargs)
        if treatment == Treatment.CASTS and args[0].dtype == torch.float16:
            result = function(*args, **kwargs)
            is_widened = isinstance(result, torch.Tensor) and result.dtype == torch.float32
            return self.narrowing.note_widened(result) if is_widened else result
        result = self._run(name, treatment, function, args, kwargs)
        return self.narrowing.note_norm(name, result) if name in NORMS else result

    def _run(self, name: str, treatment: int, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = () if treatment in _LEFT else operands_of(args, kwargs)
        if not operands or kwargs.get("inplace"):
            return function(*args, **kwargs)
        device, dtypes = operands[0].device.type, [operand.dtype for operand in operands]
        if torch.float64 in dtypes or device == "meta" or not torch.is_autocast_enabled(device):
            return function(*args, **kwargs)
        # The rules widen more results than torch does, and many ops take only operands of one dtype.
        is_mixed = len(dtypes) > 1 and are_mixed(operands)
        if treatment == Treatment.WRITES or kwargs.get("out") is not None:
            return write(name, function, args, kwargs) if is_mixed else function(*args, **kwargs)
        if treatment == Treatment.HEAVY:
            return self.narrowing.run(name, torch.get_autocast_dtype(device), function, args, kwargs)
        if is_mixed and treatment != Treatment.PROMOTES and is_aten_operator(name):
            return call_with(function, self._widened, args, kwargs)
        lows = [] if treatment in (Treatment.UNKNOWN, Treatment.LOOKUP) else [dtype for dtype in dtypes if dtype in LOW]
        if not lows or may_stay_low(name, treatment, lows[0], args, kwargs):
            result = function(*args, **kwargs)
            # Promotion may have widened it, or torch's own autocast.
            is_widened = torch.float16 in dtypes and getattr(result, "dtype", None) == torch.float32
            return self.narrowing.note_widened(result) if is_widened else result
        return call_with(function, self._widened, args, kwargs)

    def _widened(self, tensor: torch.Tensor, key: Any) -> torch.Tensor:
        return self.narrowing.note_widened(tensor.float()) if tensor.dtype in LOW else tensor


@contextmanager
def under_rules(history: History | None = None) -> Iterator[None]:
    mode = RuleMode(history)
    try:
        with carried_into_checkpoints(_again), opaque_calls_through(call_opaque), mode:
            yield
    finally:
        mode.narrowing.clear()


def _again(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with under_rules():  # Entering twice is harmless, because the outer mode finds nothing left to cast.
            return function(*args, **kwargs)

    return run
