"""Keeps a region out of autocast in what `torch.jit.trace` records, which has no way to turn autocast off."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from castplan.contracts.terms import floats_in, map_floats
from castplan.models.calls import ATTENTION_LAYER, op_name
from castplan.ops.aten import kind_of, real_name
from castplan.process._compat import body_of

_ALSO_LOWERED = ("aten::prelu", "aten::linalg_vecdot")


def traced_beyond_autocast(body: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Where the trace is later called inside autocast, the ops that autocast would lower run in float64."""
    given = floats_in((args, kwargs)) or [value for value in args if isinstance(value, torch.Tensor)]
    if not given or torch.onnx.is_in_onnx_export():  # ONNX has no autocast.
        return body(*args, **kwargs)
    with _InDtypeOf(given[0]):
        return body(*args, **kwargs)


def _beyond_autocast(given: torch.Tensor) -> torch.Tensor:
    """Autocast lowers any FP32 product, however small. This one comes from an input, so freezing cannot fold it."""
    one = given.new_ones([1, 1], dtype=torch.float32)
    return one if torch.mm(one, one).dtype == torch.float32 else one.double()


@cache
def _scripted_probe() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # The user called trace, and has been told.
        return torch.jit.script(_beyond_autocast)


class _InDtypeOf(TorchFunctionMode):
    def __init__(self, given: torch.Tensor) -> None:
        super().__init__()
        self._given = given
        self._probe: torch.Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is ATTENTION_LAYER:
            with self:
                return body_of(function)(*args, **kwargs)
        name = real_name(op_name(function).replace("__matmul__", "matmul"))
        is_lowered = (
            (kind_of(name).is_heavy or name in _ALSO_LOWERED) and not name.endswith("_") and "out" not in kwargs
        )
        if not is_lowered or any(tensor.dtype != torch.float32 for tensor in floats_in((args, kwargs))):
            return function(*args, **kwargs)
        if self._probe is None:
            self._probe = _scripted_probe()(self._given)
        probe = self._probe
        args, kwargs = map_floats(lambda tensor: tensor.type_as(probe), (args, kwargs))
        return map_floats(torch.Tensor.float, function(*args, **kwargs))
