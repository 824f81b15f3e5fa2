"""A served module's steps while `torch.compile` traces it, so that its casts become part of one graph."""

import threading
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from castplan.contracts.regions import is_inside_region
from castplan.core.edits import Read
from castplan.eager import compiled
from castplan.eager.steps import Step, Steps, name_if_heavy, reads_of, step_of
from castplan.eager.weights import PlannedWeight
from castplan.models.calls import ATTENTION_LAYER
from castplan.ops.casting import ATTENTION, attention_with_levelled_mask, read_as, run_now, scaled_back
from castplan.process._compat import body_of, constant_while_tracing, pytree
from castplan.process.tracing import only_inlined, traceable


class _Thread(threading.local):
    def __init__(self) -> None:
        self.steps: Steps | None = None  # The steps of the innermost module that is running.


tracing = _Thread()


class TracedMode(TorchFunctionMode):
    @only_inlined
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, kwargs = traceable(function), kwargs or {}
        if function is ATTENTION_LAYER:
            with self:
                return _ATTENTION_BODY(*args, **kwargs)
        name = _name_if_heavy(function) if tracing.steps else ""
        if not (tracing.steps and name) or is_inside_region() or "out" in kwargs:
            return function(*args, **kwargs)
        given = {**dict(enumerate(args)), **kwargs}
        floats = [(key, leaf) for key, value in given.items() for leaf in pytree.tree_leaves(value) if _is_float(leaf)]
        step = step_of(tracing.steps, name, [tensor for _, tensor in floats])
        if step is None or step.dtype == torch.float32 or (step.scales != (1, 1) and kwargs.keys() - {"bias"}):
            return function(*args, **kwargs)
        if not all(tensor.dtype == torch.float32 for _, tensor in floats):
            return function(*args, **kwargs)  # The author chose another precision, or an inner mode has cast them.
        reads = iter(_reads(name, tuple(key for key, _ in floats), step.kernel, step.dtype, step.scales))

        def read(leaf: Any) -> Any:
            if not _is_float(leaf):
                return leaf
            return read_as(
                run_now, compiled.value_of(leaf) if isinstance(leaf, PlannedWeight) else leaf, Read(*next(reads))
            )

        function = attention_with_levelled_mask if name == ATTENTION else function
        result = function(*pytree.tree_map(read, args), **pytree.tree_map(read, kwargs))
        if step.scales != (1, 1):
            return scaled_back(run_now, result, step.scales)
        return pytree.tree_map(lambda leaf: leaf.float() if _is_float(leaf) else leaf, result)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()


@constant_while_tracing
def _name_if_heavy(function: Any) -> str:
    return name_if_heavy(function)


@constant_while_tracing
def _reads(name: str, keys: Any, kernel: str, dtype: torch.dtype, scales: Any) -> tuple[Any, ...]:
    return tuple(map(tuple, reads_of(name, keys, Step(dtype, tuple(scales), kernel))))


_ATTENTION_BODY = body_of(ATTENTION_LAYER)
