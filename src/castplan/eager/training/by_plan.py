"""Runs a model's ops as a plan says, with values staying low between low ops.

To the model's own code a low tensor is an FP32 one: it reports that dtype, and it is widened for whatever is not
known to take it. Only a tensor that the author made low is low to that code too.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from castplan.base.errors import CastplanError
from castplan.contracts.regions import is_inside_region
from castplan.contracts.terms import LOW, map_floats
from castplan.eager.training import traced
from castplan.eager.training.casts import Narrowing
from castplan.eager.training.mixed import write
from castplan.eager.training.orders import Orders
from castplan.eager.training.treatments import (
    Treatment,
    call_with,
    call_within,
    may_stay_low,
    operands_of,
    treatment_of,
)
from castplan.eager.training.underflow import NORMS
from castplan.models.calls import ATTENTION_LAYER
from castplan.process._compat import body_of, constant_while_tracing, version_of
from castplan.process.tracing import only_inlined, traceable, wrap_graph

_ATTENTION_BODY = body_of(ATTENTION_LAYER)
_AUTHORS = "_castplan_is_the_authors"


class _Running(threading.local):
    def __init__(self) -> None:
        self.mode: LowValuesMode | None = None  # Any other such mode on torch's stack is suspended.
        self.orders: Orders | None = None  # The running module's orders. None suspends the mode.


running = _Running()


class LowValuesMode(TorchFunctionMode):
    def __init__(self, narrowing: Narrowing) -> None:
        super().__init__()
        self.narrowing = narrowing
        self.has_authors = False  # Whether the model's code has made any low tensor.
        self._floated: tuple[torch.Tensor, torch.Tensor, tuple[int, int]] | None = None

    @only_inlined
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, orders, is_traced = kwargs or {}, running.orders, torch.compiler.is_dynamo_compiling()
        if is_traced:
            _leave_this_graph_alone()
            function = traceable(function)
        if orders is None or running.mode is not self:
            return function(*args, **kwargs)
        if function is ATTENTION_LAYER:
            with self:
                return _ATTENTION_BODY(*args, **kwargs)
        name, treatment = treatment_of(function)
        if treatment == Treatment.CALLS:
            return call_within(self, function, args, kwargs)
        is_left = treatment == Treatment.LEAVE and not _names_a_dtype(name, args)
        if self.has_authors and any(getattr(operand, _AUTHORS, False) for operand in operands_of(args, kwargs)):
            is_left |= treatment == Treatment.WRITES
            return self._marked(function(*args, **kwargs) if is_left else call_with(function, widened, args, kwargs))
        if is_traced and traced.takes(name, treatment, args, kwargs) and not _names_a_dtype(name, args):
            return traced.run(self, treatment, function, args, kwargs)
        if is_left:
            result = function(*args, **kwargs)
            return torch.float32 if isinstance(result, torch.dtype) and result in LOW else result
        operands = operands_of(args, kwargs)
        dtype = orders.dtype_for(name, operands) if treatment == Treatment.HEAVY and "out" not in kwargs else None
        if dtype and not is_inside_region() and all(operand.dtype != torch.float64 for operand in operands):
            if is_traced:
                args, kwargs = map_floats(traced.as_low, (args, kwargs))
            result = self.narrowing.run(name, dtype, function, args, kwargs)
            if orders.widens_results:
                return map_floats(self._widened, result)
            return map_floats(traced.stand_in, result) if is_traced else result
        lows = [operand.dtype for operand in operands if operand.dtype in LOW]
        if not lows:
            result = function(*args, **kwargs)
        elif treatment == Treatment.WRITES or kwargs.get("inplace") or kwargs.get("out") is not None:
            return write(name, function, args, kwargs, widened)
        elif treatment == Treatment.LOOKUP and len(lows) == len(operands):
            return function(*args, **kwargs).float()
        elif treatment == Treatment.BATCH_NORM:
            result = _normalise(name in orders.held or is_inside_region(), function, args, kwargs)
            return self.narrowing.note_norm(name, result)
        elif treatment == Treatment.CASTS and name == "aten::to" and not _asks_for_dtype(args, kwargs):
            return function(*args, **kwargs)
        elif name == "aten::float" and not is_traced:
            result = self.narrowing.note_widened(function(*args, **kwargs))
            self._floated = args[0], result, (version_of(args[0]), version_of(result))
        elif (result := self._run_low(name, treatment, operands, lows, function, args, kwargs)) is not None:
            return result
        elif name in ("aten::data_ptr", "aten::untyped_storage"):
            raise CastplanError(
                "The model asks for the memory of a tensor that the plan made low. Put a contract on the function "
                "that calls the kernel, such as @castplan.contract(torch.float32)."
            )
        else:
            result = call_with(function, self._widened, args, kwargs)
        if is_traced:
            return result
        return self._marked(self.narrowing.note_norm(name, result) if name in NORMS else result)

    def given_out(self, tensor: torch.Tensor) -> torch.Tensor:
        """A language model widens its logits for the loss and returns them too. They are worth casting only once."""
        if self._floated and self._floated[0] is tensor:
            _, wide, versions = self._floated
            if versions == (version_of(tensor), version_of(wide)) and wide.requires_grad == tensor.requires_grad:
                return wide
        wide = widened(tensor)
        return self.narrowing.note_widened(wide) if wide.dtype == torch.float32 else wide

    def _widened(self, tensor: torch.Tensor, key: Any = None) -> torch.Tensor:
        wide = widened(tensor)
        return wide if wide is tensor else self.narrowing.note_widened(wide)

    def _run_low(
        self, name: str, treatment: int, operands: Any, lows: Any, function: Any, args: Any, kwargs: Any
    ) -> Any:
        """A light op's result, or None if it must be FP32."""
        if treatment not in (Treatment.PROMOTES, Treatment.FOLLOWS, Treatment.WIDENS) or running.orders is None:
            return None
        if (
            name in running.orders.held
            or is_inside_region()
            or not may_stay_low(name, treatment, lows[0], args, kwargs)
        ):
            return None
        others = [operand for operand in operands if operand.dtype != lows[0]]
        if not others:
            return function(*args, **kwargs)
        if name in running.orders.low and all(isinstance(operand, nn.Parameter) for operand in others):
            return self.narrowing.run(name, lows[0], function, args, kwargs)  # They are biases or gains.
        # A scalar tensor would be rounded, since it takes no part in promotion.
        promotes = treatment == Treatment.PROMOTES and all(operand.dim() for operand in others)
        return self.narrowing.note_widened(function(*args, **kwargs)) if promotes else None

    def _marked(self, result: Any) -> Any:
        """The op was given no low tensor of the plan's, so a low result is the author's wish."""
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, torch.Tensor) and tensor.dtype in LOW:
                setattr(tensor, _AUTHORS, True)
                self.has_authors = True
        return result


def widened(tensor: torch.Tensor, key: Any = None) -> torch.Tensor:
    return tensor.float() if tensor.dtype in LOW and not getattr(tensor, _AUTHORS, False) else tensor


@constant_while_tracing
def _leave_this_graph_alone() -> None:
    wrap_graph(_without_orders)


def _without_orders(graph: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        orders, running.orders = running.orders, None
        try:
            return graph(*args)
        finally:
            running.orders = orders

    return run


def _names_a_dtype(name: str, args: Any) -> bool:
    """Whether the call is `view(dtype)`, which reads the tensor's bits as another dtype."""
    return name == "aten::view" and isinstance(args[-1], torch.dtype)


def _asks_for_dtype(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(isinstance(argument, torch.dtype | torch.Tensor) for argument in (*args[1:], *kwargs.values()))


def _normalise(is_held: bool, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The statistics are updated in place, so they are never cast."""
    x, *rest = args
    statistics = operands_of(rest, kwargs)
    if statistics and statistics[0].dtype in LOW:
        return function(x.to(statistics[0].dtype), *rest, **kwargs)
    return function(widened(x) if is_held else x, *rest, **kwargs)
