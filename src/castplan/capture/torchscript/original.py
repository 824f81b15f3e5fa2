"""Runs the user's own TorchScript module, or the Python model that it was scripted from, without changing it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from castplan.base.errors import CastplanError
from castplan.capture.eager_runs import call_model
from castplan.capture.torchscript import _compat
from castplan.capture.torchscript.running import failure_of
from castplan.inputs.samples import Batch
from castplan.models.python_model import preserved
from castplan.process._compat import pytree
from castplan.process.state import seeded
from castplan.programs.program import Inputs


class Original:
    def __init__(
        self, module: torch.jit.ScriptModule, model: nn.Module | None, has_state: bool, device: torch.device
    ) -> None:
        self._module, self._model, self._has_state, self._device = module, model, has_state, device
        self._in_turn: Callable[[Inputs], Any] | None = None

    def __call__(self, inputs: Inputs) -> Any:
        if self._in_turn:
            return self._in_turn(inputs)
        with self.in_turn():
            return self(inputs)

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """The calls in this block share one copy of the state, which is made when the first one needs it."""
        stack = ExitStack()

        @cache
        def module() -> torch.jit.ScriptModule:
            return copy.deepcopy(self._module) if self._has_state else self._module

        @cache
        def kept(model: nn.Module) -> nn.Module:
            stack.enter_context(preserved(model, model.parameters() if self._has_state else ()))
            return model

        def call(inputs: Inputs) -> Any:
            if self._model is not None and inputs[0] == "forward":
                return call_model(kept(self._model), Batch(tuple(inputs[1:]), {}), self._device)
            return run_method(module(), inputs, self._device)

        with stack:
            self._in_turn = call
            try:
                yield
            finally:
                self._in_turn = None


def run_method(module: torch.jit.ScriptModule, inputs: Inputs, device: torch.device) -> Any:
    method, *arguments = inputs
    with seeded(device), _compat.unoptimised():
        try:
            return getattr(module, method)(*pytree.tree_map_only(torch.Tensor, torch.clone, arguments))
        except (RuntimeError, torch.jit.Error) as error:
            raise CastplanError(f"The FP32 model itself fails on the samples ({failure_of(error)}).") from error
