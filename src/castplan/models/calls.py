"""Tells which op and which module a call belongs to, in the words of a plan."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import nn

from castplan.process._compat import MODULE_CALL, MODULE_WRAPPERS, operator_name

ATTENTION_LAYER = nn.functional.multi_head_attention_forward  # A mode sees it as one call, with many ops inside.


def op_name(function: Callable[..., Any]) -> str:
    """`F.linear` is `aten::linear`."""
    return operator_name(function) or f"aten::{getattr(function, '__name__', '')}"


def unwrapped(model: nn.Module) -> nn.Module:
    while isinstance(model, nn.parallel.DistributedDataParallel) or hasattr(model, MODULE_WRAPPERS[0]):
        model = next(model.children())
    return model


def plain_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in MODULE_WRAPPERS)


def run_as(module: nn.Module | None, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the function as if from this module's forward."""
    return function(*args, **kwargs)


def running_modules() -> Iterator[nn.Module]:
    """Innermost first. Reading the thread's stack needs no hooks, so there is nothing to share or to undo."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        if code is MODULE_CALL or code is run_as.__code__ or (code.co_name == "forward" and code.co_argcount):
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, nn.Module):
                yield first
        frame = frame.f_back
