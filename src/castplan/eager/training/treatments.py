"""What to do with a torch function that is given a low tensor, going by the rule table."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from castplan.contracts.operators import contract_of
from castplan.core.precisions import LOW_FORMATS
from castplan.core.rules import Kind, Role, Tier
from castplan.models.calls import op_name
from castplan.ops.aten import kind_of, real_name, role_of
from castplan.process._compat import constant_while_tracing, is_higher_order, is_view_operator


class Treatment:
    """The ways to treat a torch function. They are plain numbers, since an enum is too slow for every call of torch."""

    LEAVE = 0  # It is a view, or reads no values.
    HEAVY = 1
    PROMOTES = 2  # It may be low, and takes mixed dtypes as they are.
    FOLLOWS = 3  # It may be low if all its operands are.
    BATCH_NORM = 4
    LOOKUP = 5
    WRITES = 6  # It changes its first operand in place.
    WIDENS = 7  # Its rule is FP32.
    CASTS = 8
    CALLS = 9  # It is given functions to call, as a checkpoint is under torch.compile.
    UNKNOWN = 10


# Python's operators, where their names are not ATen's.
_OPERATORS = {"radd": "add", "rmul": "mul", "truediv": "div", "rpow": "pow"}
_OPERATORS |= dict.fromkeys(("rdiv", "rtruediv"), "reciprocal")  # That is how torch computes `number / tensor`.
_OPERATORS |= {"rmatmul": "matmul", "floordiv": "floor_divide", "setitem": "index_put_", "itruediv": "div_"}
_OPERATORS |= {f"i{name}": f"{name}_" for name in ("add", "sub", "mul", "div", "pow")}
_CASTS = "to type type_as float double half bfloat16".split()
_LEFT = (
    "get set getitem len iter hash repr format size dim numel stride is_contiguous is_floating_point is_complex "
    "storage_offset get_device requires_grad_ detach_ retain_grad register_hook record_stream backward grad "
    "isnan isinf isfinite"
).split()
TAKE_MIXED = ("aten::add_", "aten::sub_", "aten::mul_", "aten::div_", "aten::addcmul_", "aten::addcdiv_", "aten::copy_")
_PROMOTING = "add sub rsub mul div".split()


def treatment_of(function: Callable[..., Any]) -> tuple[str, int]:
    """The op's name in a plan, and its treatment."""
    if torch.compiler.is_dynamo_compiling():  # The compiler takes a string or an int as a constant, but no pair.
        return _traced_name(function), _traced_treatment(function)
    return _treatment_of(function)


@constant_while_tracing
def _traced_name(function: Callable[..., Any]) -> str:
    return _treatment_of(function)[0]


@constant_while_tracing
def _traced_treatment(function: Callable[..., Any]) -> int:
    return _treatment_of(function)[1]


def _treatment_of(function: Callable[..., Any]) -> tuple[str, int]:
    found = _by_rule(function)
    # Where there is a contract, the dispatcher makes the casts.
    return (found[0], Treatment.LEAVE) if contract_of(found[0]) else found


@lru_cache(maxsize=4096)
def _by_rule(function: Callable[..., Any]) -> tuple[str, int]:
    if is_higher_order(function):
        return "", Treatment.CALLS
    library, _, short = real_name(op_name(function)).partition("::")
    if library != "aten":
        return f"{library}::{short}", Treatment.UNKNOWN
    if short.startswith("__"):
        short = _OPERATORS.get(short.strip("_"), short.strip("_"))
    name = f"aten::{short}"
    kind = kind_of(name)
    if short in _CASTS:
        return name, Treatment.CASTS
    if short in _LEFT or is_view_operator(short):
        return name, Treatment.LEAVE
    if short.endswith("_"):
        return name, Treatment.WRITES
    if kind.is_heavy:
        return name, Treatment.HEAVY
    if kind in (Kind.BATCH_NORM, Kind.LOOKUP):
        return name, Treatment.LOOKUP if kind is Kind.LOOKUP else Treatment.BATCH_NORM
    # On a CPU, a low layer norm's backward sums over the rows in the low dtype. In bfloat16 that is 5 to 10% off.
    if kind.tier is Tier.SENSITIVE or kind in (Kind.FUSED_NORM, Kind.NO_KERNEL):
        return name, Treatment.WIDENS
    if kind is Kind.FILL:
        return name, Treatment.UNKNOWN
    if kind.tier is Tier.FREE or "dropout" in short:
        return name, Treatment.PROMOTES if short in _PROMOTING else Treatment.FOLLOWS
    return name, Treatment.UNKNOWN


@constant_while_tracing
def is_aten_operator(name: str) -> bool:
    """False for a custom operator, and for a library's own function that hands itself to a mode."""
    library, _, short = name.partition("::")
    return library == "aten" and hasattr(torch.ops.aten, short)


def operands_of(args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Gives a call's float tensors. It looks one level into lists, which is as deep as torch's functions take them."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            if value.is_floating_point():
                found.append(value)
        elif type(value) in (list, tuple):
            found += [item for item in value if isinstance(item, torch.Tensor) and item.is_floating_point()]
    return found


def call_with(function: Callable[..., Any], change: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    """`change` is given each float operand, with its position or keyword."""

    def changed(value: Any, key: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return change(value, key) if value.is_floating_point() else value
        if type(value) in (list, tuple) and value and isinstance(value[0], torch.Tensor):
            return type(value)([changed(item, key) for item in value])
        return value

    return function(
        *[changed(value, key) for key, value in enumerate(args)],
        **{key: changed(value, key) for key, value in kwargs.items()},
    )


def call_within(mode: Any, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Torch takes a mode off its stack while the mode handles a call, so the first argument must put it back."""

    def body(*inner: Any, **named: Any) -> Any:
        with mode:
            return args[0](*inner, **named)

    with mode:  # torch.compile lets a checkpointed function change the stack only if that has happened before.
        pass
    return function(body if callable(args[0]) else args[0], *args[1:], **kwargs)


_LIMITS = {getattr(torch, name): (low.smallest_normal, low.largest) for name, low in LOW_FORMATS.items()}


def may_stay_low(name: str, treatment: int, dtype: torch.dtype, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a light op may run in `dtype` with these arguments."""
    if treatment == Treatment.WIDENS:
        # A cube is GELU written out, and bfloat16 has the range for it.
        is_cube = name == "aten::pow" and len(args) == 2 and isinstance(args[1], int | float) and args[1] == 3
        return is_cube and dtype == torch.bfloat16
    if name == "aten::div" and isinstance(args[1] if len(args) > 1 else kwargs.get("other"), torch.Tensor):
        return False
    smallest, largest = _LIMITS[dtype]
    for value in (*args, *kwargs.values()):
        if isinstance(value, int | float) and (0 < abs(value) < smallest or largest < abs(value) < float("inf")):
            return False  # It is an epsilon or a mask's constant.
    return True


def saturated(value: Any, dtype: torch.dtype) -> Any:
    """Brings a mask's huge negative constant into the range of `dtype`, and leaves any other value as it is."""
    largest = _LIMITS[dtype][1]
    return -largest / 2 if isinstance(value, int | float) and -float("inf") < value < -largest else value


@constant_while_tracing
def is_mask(name: str, key: str | int) -> bool:
    return role_of(name, key) is Role.MASK
