"""Tells the mode which module is running, and gives FP32 tensors to all that is outside the modules' own code."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from castplan.base.errors import CastplanError
from castplan.contracts.regions import is_inside_region, plans_suspended
from castplan.contracts.terms import LOW, map_floats
from castplan.contracts.widening import weights_in
from castplan.eager._compat import registries, untraced, without_modes
from castplan.eager.first_calls import check_before_graph
from castplan.eager.training.by_plan import LowValuesMode, running, widened
from castplan.eager.training.casts import Narrowing
from castplan.eager.training.orders import Orders
from castplan.eager.training.other_weights import FirstCall
from castplan.eager.training.patches import carried_into_checkpoints, opaque_calls_through
from castplan.models.overrides import MODULE_LOAD, Override, overrides_of
from castplan.process import _compat
from castplan.process.tf32 import true_fp32


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: tuple[Mapping[nn.Module, Orders], ...] = ()  # The orders of each block that this thread is in.


class Block(threading.local):
    """One use of a plan. It is open in the thread that entered it, or in all threads."""

    def __init__(self, is_open: bool) -> None:
        self.is_everywhere = self.is_open = is_open
        self.narrowing = Narrowing()

    def __reduce__(self) -> Any:
        return Block, (self.is_everywhere,)


_thread = _Thread()
_CHANGING = threading.Lock()


class Following:
    """Makes the modules follow their orders while the block is open, until `remove()`."""

    def __init__(self, orders: Mapping[nn.Module, Orders], block: Block, first: FirstCall | None = None) -> None:
        self.block, model = block, next(iter(orders))
        with _CHANGING:
            self._parts: list[Override] = [_OneDevice(model)]
            for module, own in orders.items():
                is_script = isinstance(module, torch.jit.ScriptModule)
                self._parts += [] if is_script else [_Forward(module, own, block, first if module is model else None)]
                self._parts += [_NoCasts(module)] if block.is_everywhere and not is_script else []
                if is_script or block.is_everywhere or _compat.has_hooks(module):
                    self._parts.append(_Call(module))
            if first and block.is_everywhere:
                self._parts.append(_Reloading(model, first))

    def remove(self) -> None:
        with _CHANGING:
            while self._parts:
                self._parts.pop().remove()
        self.block.narrowing.clear()


@contextmanager
def followed(orders: Mapping[nn.Module, Orders], first: FirstCall | None = None) -> Iterator[None]:
    """Makes the modules follow their orders inside the block, in this thread alone."""
    following = Following(orders, Block(is_open=False), first)
    following.block.is_open, outer, _thread.open = True, _thread.open, (*_thread.open, orders)
    try:
        with _reaching(), _compat.autocast_disabled():  # torch's own would lower the ops that the plan keeps FP32.
            yield
    finally:
        following.block.is_open, _thread.open = False, outer
        following.remove()


class _Forward(Override):
    first: FirstCall | None = None  # Only the outermost module has one.

    def __init__(self, module: nn.Module, orders: Orders, block: Block, first: FirstCall | None) -> None:
        super().__init__(module)
        self.orders, self.block, self.first = orders, block, first
        self.later: tuple[Block, ...] = ()  # The blocks that have come since. One that is open decides instead.
        for earlier in overrides_of(module) if self.previous else ():
            if type(earlier) is _Forward and earlier is not self:
                earlier.later = (*earlier.later, block)
        if not block.is_everywhere:
            self.as_method()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.block.is_open or (self.later and any(block.is_open for block in self.later)):
            return self._forward(args, kwargs)
        if running.mode is None:
            return self._enter(args, kwargs)
        if self.orders.masters and torch.compiler.is_dynamo_compiling():  # It gives true dtypes by itself.
            _check_masters(self.module, self.orders)
        elif self.orders.masters:
            with without_modes():
                _check_masters(self.module, self.orders)
        outer, running.orders = running.orders, self.orders
        try:
            result = self._forward(args, kwargs)
        finally:
            running.orders = outer
        return map_floats(running.mode.given_out, result) if outer is None else result

    def remove(self) -> None:
        super().remove()
        for earlier in overrides_of(self.module) if self.previous else ():
            if type(earlier) is _Forward:
                earlier.later = tuple(block for block in earlier.later if block is not self.block)

    def _forward(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.previous is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.previous(*args, **kwargs)

    def check_first_call(self, args: Any, kwargs: dict[str, Any]) -> None:
        if self.first is not None:
            untraced(self.first.check)(self.module, self._in_fp32, self, (args, kwargs))

    def _in_fp32(self, *args: Any, **kwargs: Any) -> Any:
        with plans_suspended(), true_fp32():
            return self(*args, **kwargs)

    def _enter(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.first is not None and self.first.is_due:
            if torch.compiler.is_dynamo_compiling():
                check_before_graph(self, args, kwargs)
            else:
                self.check_first_call(args, kwargs)
        mode = running.mode = LowValuesMode(self.block.narrowing)
        try:
            if not torch.compiler.is_dynamo_compiling():
                with _reaching(), _compat.autocast_disabled(), mode:
                    return self(*args, **kwargs)
            if not _compat.autocast_is_on():
                with mode:
                    return self(*args, **kwargs)
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False), mode:
                return self(*args, **kwargs)
        finally:
            running.mode = None
            if self.block.is_everywhere and not torch.compiler.is_dynamo_compiling():
                self.block.narrowing.clear()


def _check_masters(module: nn.Module, orders: Orders) -> None:
    """FSDP gives a module low weights for each call, without any cast that could be refused."""
    own = registries(module)[0]
    for name, harmless in orders.masters:
        weight = own[name] if name in own else vars(module).get(name)  # The first FSDP keeps plain attributes.
        if weight is not None and (dtype := weight.dtype) in LOW and dtype != harmless:
            raise CastplanError(
                f"The {name} of a {type(module).__name__} has become {dtype}, and the plan needs it in FP32. The plan "
                "makes its own casts, so do not cast the model, and shard it with no param_dtype in FSDP's policy."
            )


class _NoCasts(Override):
    """`.half()` and `.to()` arrive here, before any weight has been rounded."""

    method = _compat.MODULE_CAST

    def __call__(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        wide = next((weight for weight in weights_in(self.module) if weight.dtype == torch.float32), None)
        if wide is not None and convert(torch.empty(0, 0, 0, 0, dtype=wide.dtype, device=wide.device)).dtype in LOW:
            raise CastplanError(
                "A plan is attached to this model. It makes its own casts from FP32 weights, so the model cannot be "
                "cast. Use .to(device) alone. To serve low weights, remove the plan and use castplan.apply."
            )
        return self.__wrapped__(convert, recurse)


class _Reloading(Override):
    method = MODULE_LOAD

    def __init__(self, module: nn.Module, first: FirstCall) -> None:
        super().__init__(module)
        self.first = first

    def __call__(self, *args: Any) -> None:
        self.first.is_due = True
        self.__wrapped__(*args)


def is_attached(module: nn.Module) -> bool:
    return any(isinstance(override, _Forward) and override.block.is_everywhere for override in overrides_of(module))


class _Call(Override):
    """Hooks, such as FSDP's, must see true dtypes. So must TorchScript."""

    method = _compat.MODULE_CALL.co_name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _compat.has_hooks(self.module) or isinstance(self.module, torch.jit.ScriptModule):
            return _outside(self.__wrapped__, args, kwargs)
        return self.__wrapped__(*args, **kwargs)


class _OneDevice(Override):
    method = _compat.MODULE_REPLICATE

    def __call__(self) -> None:
        raise CastplanError("A plan cannot follow nn.DataParallel's copies. Use DistributedDataParallel.")


def _outside(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if running.orders is None:
        return function(*args, **kwargs)
    orders, running.orders = running.orders, None
    try:
        args, kwargs = map_floats(widened, (args, kwargs))
        return function(*args, **kwargs)
    finally:
        running.orders = orders


@contextmanager
def _reaching() -> Iterator[None]:
    with opaque_calls_through(_outside), carried_into_checkpoints(_again):
        yield


def _again(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, as it must run when backward calls it again."""
    blocks, is_pinned, own = _thread.open, is_inside_region(), running.orders

    def run(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for orders in blocks:
                stack.enter_context(followed(orders))
            if is_pinned:
                stack.enter_context(plans_suspended())
            if own is not None:
                stack.enter_context(_resumed(own))
            return function(*args, **kwargs)

    return run


@contextmanager
def _resumed(orders: Orders) -> Iterator[None]:
    outer, mode = (running.mode, running.orders), LowValuesMode(Narrowing())
    running.mode, running.orders = mode, orders
    try:
        with _reaching(), mode:
            yield
    finally:
        running.mode, running.orders = outer
        mode.narrowing.clear()
