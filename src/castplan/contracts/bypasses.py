"""Refuses a pin that does nothing, because the model computes with the layer's weights and never calls the layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from castplan._pickles import stored_as
from castplan.base.errors import CastplanError
from castplan.contracts.terms import floats_in
from castplan.models.calls import running_modules
from castplan.models.overrides import Override
from castplan.process._compat import TorchDispatchMode


class BypassedPinError(CastplanError):
    """A pinned layer's weights are used although the layer is never called."""


@stored_as("pinned watch")
class FirstCallWatch(Override):
    """Watching slows every kernel, so it covers the model's first call in training and its first in evaluation."""

    def __init__(self, model: nn.Module, pinned: Mapping[nn.Module, str]) -> None:
        super().__init__(model)
        self.pinned = list(pinned.items())
        self.checked: frozenset[bool] = frozenset()  # The values of `training` that have been watched.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or self.module.training in self.checked:
            return self.__wrapped__(*args, **kwargs)
        with _WeightReads(self.module, dict(self.pinned)) as reads:
            result = self.__wrapped__(*args, **kwargs)
        for module, path in self.pinned:
            if module in reads.readers and module not in reads.called:
                raise BypassedPinError(
                    f'keep_fp32 cannot hold "{path}": the model computes with its weights but never calls it. '
                    f'Pin {reads.readers[module]} instead, or the op that reads them, such as "aten::linear".'
                )
        self.checked |= {self.module.training}
        return result


class _WeightReads(TorchDispatchMode):
    """It sees only kernels, so asking a weight for its dtype is no read, and torch keeps its fused paths."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, pinned: Mapping[nn.Module, str]) -> None:
        super().__init__()
        self._pinned, self._paths = pinned, {module: path for path, module in model.named_modules()}
        self._layers: dict[torch.Tensor, nn.Module] = {
            weight: module for module in pinned for weight in module.parameters()
        }
        prefixes = tuple(f"{path}." for path in pinned.values())
        named = model.named_modules(remove_duplicate=False)
        self._unpinned = {module for path, module in named if not f"{path}.".startswith(prefixes)}
        self.called: set[nn.Module] = set()
        self.readers: dict[nn.Module, str] = {}  # For each pinned layer, what else has read its weights.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise a compiled part of the model would run uncompiled.

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for weight in floats_in((args, kwargs)):
            if weight in self._layers:
                self._note(weight)
        return function(*args, **(kwargs or {}))

    def _note(self, weight: torch.Tensor) -> None:
        running = list(running_modules())
        if pinned := self._pinned.keys() & running:
            self.called |= pinned
        elif running and not self._is_tied_to(running[0], weight):
            prefix = self._pinned[self._layers[weight]]
            path = next((self._paths[module] for module in running if module in self._paths), "")
            is_own_part = path.startswith(f"{prefix}.")
            reader = f'its parts, as in "{prefix}.*"' if is_own_part else f'"{path}"' if path else "the whole model"
            self.readers[self._layers[weight]] = reader

    def _is_tied_to(self, module: nn.Module, weight: torch.Tensor) -> bool:
        """A table that is tied to a pinned head reads the weight as its own."""
        return module in self._unpinned and any(weight is own for own in module.parameters(recurse=False))
