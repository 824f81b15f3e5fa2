"""Makes an export show what it would otherwise lose: `custom_fwd`, CUDA autocast regions and references."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch.fx.traceback import annotate
from torch.overrides import TorchFunctionMode

from castplan.contracts import regions
from castplan.contracts.operators import contract_of
from castplan.contracts.terms import LOW
from castplan.process._compat import operator_name, replaced

_CUSTOM_FWD = torch.amp.custom_fwd(print, device_type="cpu").__code__


@contextmanager
def declarations_shown() -> Iterator[None]:
    with regions.plans_suspended(), _CustomFwd(), ExitStack() as stack:
        if not torch.cuda.is_available():  # An enabled CUDA region would be recorded as a disabled one.
            stack.enter_context(replaced(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False))
            stack.enter_context(replaced(torch.cuda, "is_bf16_supported", _is_asked_by_autocast))
        yield


def _is_asked_by_autocast(*_: Any, **__: Any) -> bool:
    return sys._getframe(1).f_code is torch.autocast.__init__.__code__


class _CustomFwd(TorchFunctionMode):
    """`custom_fwd` does nothing while autocast is off, so only the stack shows that an op is inside one."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame: FrameType | None = None if torch.compiler.is_dynamo_compiling() else sys._getframe(1)
        while frame and not (frame.f_code is _CUSTOM_FWD and frame.f_locals["cast_inputs"]):
            frame = frame.f_back
        if frame is None:
            return function(*args, **(kwargs or {}))
        mark = regions.ACCEPTS_LOW if frame.f_locals["cast_inputs"] in LOW else regions.CUSTOM_FWD
        with annotate({mark: frame.f_locals["fwd"].__qualname__}):
            return function(*args, **(kwargs or {}))


class ReferencesInPlace(TorchFunctionMode):
    """Swaps each operator for its reference, so that a saved file needs no library."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        contract = contract_of(operator_name(function) or "")
        if contract and contract.reference:
            with self:
                return contract.reference.function(*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))
