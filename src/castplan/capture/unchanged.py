"""Makes a copy of the user's model compute in FP32 as it was measured, whatever the caller has switched on."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from castplan._pickles import stored_as
from castplan.inputs.whole_batches import spread
from castplan.models.overrides import Override
from castplan.process._compat import autocast_disabled, autocast_is_on
from castplan.process.tf32 import fp32_while_serving
from castplan.process.tracing import keep_this_graph_in_fp32, traceable_autocast_off


def held_in_fp32(model: nn.Module, takes_whole_batches: bool = False) -> nn.Module:
    """Changes the model in place. It adds no hooks, because one would turn off torch's fused attention."""
    _InFp32(model).takes_whole_batches = takes_whole_batches
    _PlainForScripting(model)
    return model


@stored_as("unchanged forward")
class _InFp32(Override):
    takes_whole_batches = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = spread(args, kwargs) if self.takes_whole_batches else (args, kwargs)  # type: ignore[assignment]
        if torch.compiler.is_dynamo_compiling():
            keep_this_graph_in_fp32()
            with traceable_autocast_off() if autocast_is_on() else nullcontext():
                return self.__wrapped__(*args, **kwargs)
        with fp32_while_serving, autocast_disabled() if autocast_is_on() else nullcontext():
            return self.__wrapped__(*args, **kwargs)


@stored_as("unchanged scripting")
class _PlainForScripting(Override):
    """TorchScript can compile only the model's own forward, and has no way to set torch's switches."""

    method = "__prepare_scriptable__"

    def __call__(self) -> nn.Module:
        plain = copy.copy(self.module)
        del vars(plain)[self.method]
        held = vars(plain).pop(_InFp32.method)
        if (forward := held.previous if isinstance(held, _InFp32) else held) is not None:
            vars(plain)[_InFp32.method] = forward
        prepare = self.previous or getattr(plain, self.method, None)  # A pin or a contract refuses here.
        return prepare() if prepare else plain
