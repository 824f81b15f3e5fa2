"""The casts down for heavy ops, each made once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from castplan.eager._compat import is_in_selective_checkpoint
from castplan.eager.training.treatments import call_with, is_mask
from castplan.eager.training.underflow import History, watch_low, watch_norm, watch_this_graph, watch_wide
from castplan.ops.casting import ATTENTION, attention_with_levelled_mask
from castplan.process._compat import version_of
from castplan.process.recurrent import with_weights_in_one_block


class Narrowing:
    """Keeps each weight's low copy, and the last activation's, which the query, key and value layers share."""

    def __init__(self, history: History | None = None) -> None:
        self._history = history
        self._is_watching = False  # Whether a float16 op has run, whose gradient may underflow.
        self._weights: dict[int, tuple[torch.Tensor, Any, torch.Tensor]] = {}
        self._last: dict[int, tuple[torch.Tensor, Any, torch.Tensor]] = {}

    def run(self, name: str, dtype: torch.dtype, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def read(tensor: torch.Tensor, key: str | int) -> torch.Tensor:
            if tensor.dtype == dtype or (name == ATTENTION and is_mask(name, key)):
                return tensor
            return self.cast(tensor, dtype)

        kernel = attention_with_levelled_mask if name == ATTENTION else with_weights_in_one_block(name, function)
        result = call_with(kernel, read, args, kwargs)
        if dtype == torch.float16 and torch.compiler.is_dynamo_compiling():
            watch_this_graph()
        elif dtype == torch.float16:
            self._is_watching = True
            watch_low(result, self._history)
        return result

    def note_widened(self, result: Any) -> Any:
        """Takes an FP32 result that was made from low values, and gives it back."""
        if not torch.compiler.is_dynamo_compiling() and self._is_watching:
            watch_wide(result)
        return result

    def note_norm(self, name: str, result: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and self._is_watching:
            watch_norm(name, result)
        return result

    def cast(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        # The compiler merges equal casts by itself. With no backward to mark the end of a step, nothing is kept.
        if torch.compiler.is_compiling() or not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor.to(dtype)
        if is_in_selective_checkpoint():  # It must see the same ops when it recomputes, and no cast is kept till then.
            return tensor.to(dtype)
        is_weight = tensor.is_leaf and isinstance(tensor, nn.Parameter)
        known, state = self._weights if is_weight else self._last, (version_of(tensor), dtype)
        if (found := known.get(id(tensor))) and found[1] == state:
            return found[2]
        low = tensor.to(dtype)
        if not is_weight:
            known.clear()
        elif low.grad_fn:  # An optimizer may change the weight through `data`, which counts no version.
            low.grad_fn.register_prehook(self._forget)
            if dtype == torch.float16 and tensor.dim() > 1:  # A bias's gradient may be mere noise.
                watch_low(low)
        known[id(tensor)] = tensor, state, low
        return low

    def _forget(self, gradients: Any) -> None:
        self.clear()

    def clear(self) -> None:
        self._weights.clear()
        self._last.clear()
