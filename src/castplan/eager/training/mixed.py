"""Calls that would meet two float dtypes only because castplan chose the precision of the ops before them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from castplan.contracts.terms import LOW, floats_in, map_floats
from castplan.eager._compat import push_function_mode
from castplan.eager.training.treatments import TAKE_MIXED, Treatment, call_with, operands_of, saturated, treatment_of


def as_fp32(tensor: torch.Tensor, key: Any = None) -> torch.Tensor:
    return tensor.float() if tensor.dtype in LOW else tensor


def are_mixed(tensors: list[torch.Tensor]) -> bool:
    dtypes = {tensor.dtype for tensor in tensors}
    return len(dtypes) > 1 and torch.float64 not in dtypes


def write(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], widen: Any = as_fp32) -> Any:
    """A widened copy would lose the write, so the op takes the dtype of what it writes to."""
    target = kwargs.get("out")
    if target is None:
        target = args[0] if args else kwargs.get("input")
    if isinstance(target, tuple) and target:  # The values and the indices of an op such as `max`.
        target = target[0]
    if name in TAKE_MIXED or not isinstance(target, torch.Tensor):
        return function(*args, **kwargs)
    if target.dtype not in LOW:
        return call_with(function, widen, args, kwargs)
    args = [saturated(value, target.dtype) for value in args]
    kwargs = {key: saturated(value, target.dtype) for key, value in kwargs.items()}
    return call_with(function, lambda tensor, _: tensor.to(target.dtype), args, kwargs)


def call_opaque(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a TorchScript function or an autograd Function, whose ops the rules cannot reach one by one."""
    if not are_mixed([tensor for tensor in floats_in((args, kwargs)) if not isinstance(tensor, nn.Parameter)]):
        return function(*args, **kwargs)
    if isinstance(getattr(function, "__self__", None), torch.jit.ScriptFunction):
        args, kwargs = map_floats(as_fp32, (args, kwargs))
        return function(*args, **kwargs)
    result = function(*args, **kwargs)
    nodes = [tensor.grad_fn for tensor in floats_in(result) if tensor.grad_fn is not None]
    if nodes:  # The engine restores the thread's modes after each node.
        nodes[0].register_prehook(lambda _: push_function_mode(_MixedProducts()))
    return result


class _MixedProducts(TorchFunctionMode):
    """A Function's backward runs outside autocast, where a product of a low and an FP32 tensor would fail."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            treatment_of(function)[1] == Treatment.HEAVY
            and "out" not in kwargs
            and are_mixed(operands_of(args, kwargs))
        ):
            return call_with(function, as_fp32, args, kwargs)
        return function(*args, **kwargs)
