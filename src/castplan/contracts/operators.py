"""`op_contract`: for operators that someone else registered, in Python or C++.

The contract is a kernel in torch's dispatcher, so it also holds for calls from TorchScript and C++.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from castplan.base.errors import CastplanError, did_you_mean
from castplan.contracts import regions
from castplan.contracts.references import Reference
from castplan.contracts.terms import (
    ANY,
    MATCH,
    Casts,
    Kind,
    Terms,
    floats_in,
    map_floats,
    target_of,
    terms_from,
    wanted_dtypes,
)
from castplan.core.graph import Contract
from castplan.process import _compat

_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMPS", "AutogradXPU")


@dataclass
class OperatorContract:
    terms: Terms
    arguments: list[str]
    reference: Reference | None
    library: torch.library.Library  # The kernels stay registered while it lives.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running: set[str] = set()


_contracts: dict[str, OperatorContract] = {}
_thread = _Thread()


def contract_of(operator: str) -> OperatorContract | None:
    """`operator` is `library::name`, with no overload."""
    return _contracts.get(operator)


def planning_contract(operator: str) -> Contract | None:
    """The contract as the planner reads it. A low op may still give FP32 results, so cast them before use."""
    if (contract := _contracts.get(operator)) is None:
        return None
    fixed = frozenset(name for name in contract.arguments if contract.terms.kind_of(name) not in (ANY, MATCH))
    return Contract(f"the contract of {operator}", contract.terms.accepts_low, fixed)


def op_contract(
    operator: Any, default: Kind | None = None, /, *, reference: Callable[..., Any] | None = None, **arguments: Kind
) -> None:
    """Declare the dtypes that a registered operator accepts. It holds for every caller in this process.

    Args:
        operator: `"library::name"`, or the operator itself. The contract covers all its overloads.
        default: A dtype, "match" (the widest among the matching arguments) or "any".
        reference: The same function in plain torch, for where the kernel cannot be captured, exported or run.
        arguments: The same three kinds, for single arguments by their names in the operator's schema.
    """
    terms = terms_from(default, arguments)
    name, overloads = _find(operator)
    schemas = map(_compat.schema_of_operator, overloads)
    names = list(dict.fromkeys(argument.name for schema in schemas for argument in schema.arguments))
    terms.check_names(name, names)
    stand_in = None if reference is None else Reference(reference, name)
    if declared := _contracts.get(name):
        terms.check_agrees(declared.terms, name, names)
        declared.reference = stand_in or declared.reference
        return

    contract = OperatorContract(terms, names, stand_in, torch.library.Library(name.partition("::")[0], "FRAGMENT"))
    for overload in overloads:
        # Above autograd, so that it records the casts; and below it, for inference mode, which skips autograd.
        kernels = {key: torch.library.get_kernel(overload, key).call_boxed for key in _AUTOGRAD_KEYS}
        kernels["BackendSelect"] = partial(_compat.call_backend, overload)
        for key, kernel in kernels.items():
            _compat.override_kernel(contract.library, overload, key, partial(_enforce, contract, overload, kernel))
    _contracts[name] = contract


def _find(operator: Any) -> tuple[str, list[Any]]:
    name = operator if isinstance(operator, str) else _compat.operator_name(operator)
    if not name:
        raise CastplanError(
            f'op_contract takes an operator or its name, such as "my_lib::scan", not {operator!r}. For a Python or '
            "pybind function, use castplan.contract."
        )
    library, _, short = name.partition("::")
    if library in ("aten", "prims"):
        raise CastplanError(
            f'{name} is built into torch, where a contract would change every model. Use keep_fp32 with "{name}".'
        )
    short = short.partition(".")[0]
    packet = getattr(getattr(torch.ops, library), short, None) if library and short else None
    if packet is None:
        raise CastplanError(
            f'No operator "{name}" is registered.{did_you_mean(name, _compat.operator_names())} Import the package '
            'or load the library that defines it first, and name it as "library::name".'
        )
    return f"{library}::{short}", [getattr(packet, overload) for overload in packet.overloads()]


def _enforce(contract: OperatorContract, overload: Any, kernel: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    schema = _compat.schema_of_operator(overload)
    if schema.name in _thread.running:  # The kernel above autograd has done the work.
        return kernel(keys, *args, **kwargs)

    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    dtypes = wanted_dtypes([contract.terms.kind_of(name) for name in given], list(given.values()))
    casts = Casts()

    def cast(dtype: torch.dtype | None, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if target_of(tensor, dtype) == tensor.dtype else casts.to(tensor, target_of(tensor, dtype))

    values = {name: map_floats(partial(cast, dtype), given[name]) for name, dtype in zip(given, dtypes, strict=True)}
    body: Callable[..., Any] = partial(kernel, keys)
    if contract.reference and not any(map(_compat.is_fake, floats_in(values))):
        body = partial(contract.reference.run, body)
    elif contract.reference and (torch.compiler.is_exporting() or not _compat.has_own_fake_kernel(overload)):
        # A saved file holds the reference, so an export must learn which sizes it fixes.
        body = contract.reference.function

    _thread.running.add(schema.name)
    try:
        result = regions.run_eagerly(body, list(values.values())[: len(args)], {name: values[name] for name in kwargs})
    finally:
        _thread.running.discard(schema.name)
    written = (argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write)
    casts.write_back(floats_in([values.get(name) for name in written]))
    return result
