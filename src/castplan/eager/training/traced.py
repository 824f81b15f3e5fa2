"""Keeps values low while `torch.compile` traces a model that follows a plan.

The compiler answers `tensor.dtype` without asking a mode. So the model's code is given an FP32 stand-in for each low
tensor. An op that may be low reads the low tensor behind it, and the compiler drops a stand-in that nothing reads.
"""

from collections.abc import Callable
from typing import Any

import torch

from castplan.contracts.terms import LOW, map_floats
from castplan.eager.training.treatments import TAKE_MIXED, Treatment, call_with, operands_of
from castplan.process import tracing
from castplan.process._compat import constant_while_tracing

_MAY_BE_LOW = (Treatment.PROMOTES, Treatment.FOLLOWS, Treatment.WIDENS, Treatment.BATCH_NORM)


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype not in LOW:
        return tensor
    wide = tensor.float()
    tracing.note_copy(wide, tensor)
    return wide


def as_low(tensor: torch.Tensor, key: Any = None) -> torch.Tensor:
    return tracing.cast_back(tensor) if tracing.is_copy(tensor) else tensor


def takes(name: str, treatment: int, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call is a light op on stand-ins. Any other op may read them as the FP32 tensors that they are."""
    is_light = treatment in (*_MAY_BE_LOW, Treatment.LEAVE) or name in (*TAKE_MIXED, "aten::relu_")
    return is_light and len(args) > 0 and "out" not in kwargs and any(map(tracing.is_copy, operands_of(args, kwargs)))


def run(mode: Any, treatment: int, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Gives the mode the low tensors, so that it decides as it does in eager code."""

    def decided(*low_args: Any, **low_kwargs: Any) -> Any:
        return mode.__torch_function__(function, (), low_args, low_kwargs)

    target, position = args[0], _position_of_inplace(function)
    is_in_place = treatment == Treatment.WRITES or kwargs.get("inplace") or (position < len(args) and args[position])
    if treatment != Treatment.LEAVE and not is_in_place:
        return map_floats(stand_in, call_with(decided, as_low, args, kwargs))
    if is_in_place and tracing.is_untouched_copy(target):
        low = call_with(decided, as_low, (as_low(target).clone(), *args[1:]), kwargs)
        target.copy_(low)
        tracing.note_copy(target, low)
        return target
    result = function(*args, **kwargs)
    if isinstance(target, torch.Tensor) and tracing.is_copy(target):
        for view in result if isinstance(result, tuple | list) else (result,):
            if isinstance(view, torch.Tensor) and view.dtype == torch.float32:
                tracing.note_view(view, target)
    return result


@constant_while_tracing
def _position_of_inplace(function: Any) -> int:
    """Gives a position past all the arguments if the function has no `inplace` parameter."""
    code = getattr(function, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return names.index("inplace") if "inplace" in names else 1 << 16
