"""A served model's weights as `torch.compile` sees them. A packed one stays behind an operator of its own."""

import itertools
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.nn import functional

from castplan.process._compat import plain_tensors, pytree

HANDLES = itertools.count()
BY_HANDLE: WeakValueDictionary[int, Any] = WeakValueDictionary()

_LIBRARY = torch.library.Library("castplan_served", "FRAGMENT")
_LIBRARY.define("linear(Tensor x, Tensor? bias, SymInt weight, bool is_transposed, SymInt columns) -> Tensor")
_LIBRARY.define("lookup(Tensor indices, SymInt weight, SymInt columns) -> Tensor")
_LIBRARY.define("value(SymInt weight, SymInt[] shape, Device device) -> Tensor")
_OPERATORS = torch.ops.castplan_served
_METADATA = ("shape", "ndim", "device", "layout", "requires_grad", "is_cuda", "is_cpu", "is_meta", "is_nested")
_METADATA_CALLS = (torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.is_floating_point)


def linear_layer(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any, bool] | None:
    """For a linear layer's call, gives the activation, the weight, the bias, and whether the weight is (in, out)."""
    if function is functional.linear and not kwargs:
        return args[0], args[1], args[2] if len(args) > 2 else None, False
    if function is torch.addmm and not kwargs:
        return args[1], args[2], args[0], True
    return None


def needs_no_values(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a weight that runs its own layer can stay behind its operator in this call."""
    is_layer = linear_layer(function, args, kwargs) is not None or function is functional.embedding
    return is_layer or function == torch.Tensor.dtype.__get__ or _is_metadata(function)  # type: ignore[attr-defined]


def _is_metadata(function: Any) -> bool:
    return function in _METADATA_CALLS or any(function == getattr(torch.Tensor, name).__get__ for name in _METADATA)


def on_weights(cls: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stands in for the `__torch_function__` of `cls` while code is traced."""

    def value(tensor: Any) -> Any:
        return value_of(tensor) if isinstance(tensor, cls) else tensor

    if function == torch.Tensor.dtype.__get__:  # type: ignore[attr-defined]
        return torch.float32
    if _is_metadata(function):
        with plain_tensors():
            return function(*args, **kwargs)
    layer = linear_layer(function, args, kwargs)
    if layer is not None and isinstance(layer[1], cls) and layer[1].use is not None and not layer[0].requires_grad:
        x, weight, bias, is_transposed = layer
        columns = weight.shape[1 if is_transposed else 0]
        return _OPERATORS.linear(x, value(bias), weight.handle, is_transposed, columns)
    is_lookup = function is functional.embedding and kwargs.get("max_norm") is None
    if is_lookup and isinstance(args[1], cls) and args[1].use is not None:
        return _OPERATORS.lookup(args[0], args[1].handle, args[1].shape[1])
    return function(*pytree.tree_map(value, args), **pytree.tree_map(value, kwargs))


def value_of(weight: Any) -> torch.Tensor:
    """Gives the weight in FP32. This costs a low op nothing: the compiler drops a cast up that a cast down follows."""
    if weight.plain is None:
        return _OPERATORS.value(weight.handle, weight.shape, weight.device)
    return weight.plain.float() if weight.scale == 1 else weight.plain.float() / weight.scale


def _linear(x: torch.Tensor, bias: torch.Tensor | None, handle: int, is_transposed: bool, columns: int) -> Any:
    weight = BY_HANDLE[handle]
    result = weight.multiplied(x, bias, is_transposed, weight.use)
    if result is None:
        result = functional.linear(x, weight.value().t() if is_transposed else weight.value(), bias)
    return result.contiguous()


for _name, _real, _fake in (
    ("linear", _linear, lambda x, bias, weight, is_transposed, columns: x.new_empty(*x.shape[:-1], columns)),
    (
        "lookup",
        lambda indices, weight, columns: BY_HANDLE[weight].looked_up(indices),
        lambda indices, weight, columns: indices.new_empty(*indices.shape, columns, dtype=torch.float32),
    ),
    (
        "value",
        lambda weight, shape, device: BY_HANDLE[weight].value().clone(memory_format=torch.contiguous_format),
        lambda weight, shape, device: torch.empty(shape, dtype=torch.float32, device=device),
    ),
):
    _LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"castplan_served::{_name}", _fake, lib=_LIBRARY)
