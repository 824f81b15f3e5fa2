"""`contract`: for functions, module `forward`s and `autograd.Function`s."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from castplan.base.errors import CastplanError
from castplan.base.log import caught
from castplan.contracts import regions
from castplan.contracts.references import Reference
from castplan.contracts.terms import ANY, MATCH, Casts, Kind, Terms, map_floats, target_of, terms_from, wanted_dtypes
from castplan.contracts.widening import weights_in, with_cast_weights
from castplan.process._compat import autocast_is_on, operator_name

T = TypeVar("T")

_DECLARED = "_castplan_terms"
_BEFORE_SCRIPTING = "__prepare_scriptable__"
# A search for writes waits for the device, so it ends for a kernel that has made none in this many calls with casts.
_CALLS_SEARCHED = 16


def contract(
    default: Kind | None = None, /, *, reference: Callable[..., Any] | None = None, **arguments: Kind
) -> Callable[[T], T]:
    """Declare the dtypes that a function, a module's `forward` or an `autograd.Function` accepts.

    Float tensors, in containers too, are cast on every call, whether or not autocast is on. Autocast is off in
    the body, and gradients come back in each input's dtype.

    Args:
        default: A dtype, "match" (the widest among the matching arguments) or "any".
        reference: The same function in plain torch, for where the kernel cannot be captured, exported or run.
        arguments: The same three kinds, for single arguments by name.

    Rarer cases:
        - In `convert`, "any" and "match" may be low. An argument with no kind is left alone, and is FP32 there.
        - On a module, a dtype for all arguments also covers the weights. On an `autograd.Function`, it may stand on
          `forward`, unless there is a `setup_context`.
        - A reference takes no `ctx`, and a method's may leave `self` out. It runs, with a warning, on a device where
          the kernel has never worked.
        - `result.module` runs a function's reference, but an operator's kernel. A file whose model went through
          TorchScript still needs the operator's library.
    """
    terms = terms_from(default, arguments)

    def under_contract(function: Callable[..., Any]) -> Callable[..., Any]:
        parameters = _parameters_of(function, terms)
        is_method = bool(parameters) and parameters[0].name in ("self", "ctx")
        stand_in = _without_first(reference) if is_method and not _takes(reference, len(parameters)) else reference
        return _wrapped(function, _name_of(function), parameters, terms, stand_in)

    def decorate(target: Any) -> Any:
        if isinstance(target, staticmethod | classmethod):
            return type(target)(decorate(target.__func__))
        if isinstance(target, type) and issubclass(target, torch.autograd.Function):
            return _for_autograd_function(target, terms, reference)
        if isinstance(target, type) and issubclass(target, nn.Module):
            _Method(under_contract(target.forward)).__set_name__(target, "forward")
            return target
        if name := operator_name(target):
            raise CastplanError(f'{name} is a registered operator. Use castplan.op_contract("{name}", ...) for it.')
        if isinstance(target, type | nn.Module) or not callable(target):
            raise CastplanError(
                "A contract goes on a function, a forward method, or a subclass of nn.Module or autograd.Function, "
                f"not on {target!r:.60}. For one module of a model, use castplan.keep_fp32(model, module)."
            )
        is_method = [parameter.name for parameter in _parameters_of(target, terms)[:1]] == ["self"]
        return _Method(under_contract(target)) if is_method else under_contract(target)

    return decorate


class _Method:
    """`torch.jit.script` would compile a method's source and drop its decorator, so the class must refuse."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    def __set_name__(self, owner: type, name: str) -> None:
        setattr(owner, name, self._function)
        setattr(owner, _BEFORE_SCRIPTING, getattr(self._function, _BEFORE_SCRIPTING))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._function.__get__(instance, owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def _for_autograd_function(cls: Any, terms: Terms, reference: Callable[..., Any] | None) -> Any:
    """The casts go around `apply`, so that autograd records them and `setup_context` sees their results."""
    takes_context = cls.setup_context is torch.autograd.Function.setup_context
    name, parameters = cls.__qualname__, _parameters_of(cls.forward, terms)
    inherited = inspect.getattr_static(cls, "apply")

    def apply(subclass: type, /, *args: Any, **kwargs: Any) -> Any:
        return inherited.__get__(None, subclass)(*args, **kwargs)

    first = inspect.Parameter("cls", inspect.Parameter.POSITIONAL_ONLY)
    around = _wrapped(apply, name, [first, *parameters[takes_context:]], terms, _without_first(reference))
    inside = _wrapped(cls.forward, name, parameters, terms, None)  # torch.compile goes straight to forward.
    cls.apply, cls.forward = classmethod(around), staticmethod(inside)
    return cls


def _without_first(reference: Any) -> Any:
    """For a reference that has no use for the class, the context or the module."""
    return (lambda _, /, *args, **kwargs: reference(*args, **kwargs)) if callable(reference) else reference


def _takes(function: Any, count: int) -> bool:
    return inspect.isfunction(function) and len(inspect.signature(function).parameters) == count


def _name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__" if inspect.isbuiltin(function) else "__qualname__", function))


def _parameters_of(function: Callable[..., Any], terms: Terms) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        if terms.named:
            raise CastplanError(
                f"{_name_of(function)} does not tell Python the names of its arguments, so a contract cannot name "
                "them. Put the contract on a Python function that calls it."
            ) from None
        caught("%s has no signature, so the contract covers all its arguments alike.", _name_of(function))
        return [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]


def _wrapped(
    function: Callable[..., Any],
    name: str,
    parameters: list[inspect.Parameter],
    terms: Terms,
    stand_in: Callable[..., Any] | None,
) -> Callable[..., Any]:
    names = [parameter.name for parameter in parameters]
    terms.check_names(name, names)
    if declared := getattr(function, _DECLARED, None):
        terms.check_agrees(declared, name, names)
    reference = None if stand_in is None else Reference(stand_in, name)
    positional = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    name_by_kind = {parameter.kind.name: parameter.name for parameter in parameters}
    more_positional, more_keywords = name_by_kind.get("VAR_POSITIONAL", ""), name_by_kind.get("VAR_KEYWORD", "")
    mark = regions.ACCEPTS_LOW if terms.accepts_low else regions.FP32_ONLY
    weight_dtype = terms.default if isinstance(terms.default, torch.dtype) and names[:1] == ["self"] else None

    pointer_writes = _PointerWrites()

    def body(*args: Any, **kwargs: Any) -> Any:
        if reference is None:
            return function(*args, **kwargs)
        if torch.compiler.is_exporting() or torch.jit.is_tracing():  # A tracer cannot see into the kernel.
            return reference.function(*args, **kwargs)
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return reference.run(function, *args, **kwargs)

    def body_with_weights(module: Any, *args: Any, **kwargs: Any) -> Any:
        """A module's weights are inputs too, and `.half()` has changed them."""
        if not isinstance(module, nn.Module) or all(weight.dtype == weight_dtype for weight in weights_in(module)):
            return body(module, *args, **kwargs)
        with with_cast_weights(module, lambda weight: weight.to(weight_dtype)) as twin:
            return body(twin, *args, **kwargs)

    @functools.wraps(function)
    def under_contract(*args: Any, **kwargs: Any) -> Any:
        given = [*positional, *[more_positional] * len(args)][: len(args)]
        given += [keyword if keyword in names else more_keywords for keyword in kwargs]
        kinds, values, casts = [terms.kind_of(argument) for argument in given], [*args, *kwargs.values()], Casts()
        pairs = zip(values, kinds, wanted_dtypes(kinds, values), strict=True)
        cast = [_cast(value, kind, dtype, casts) for value, kind, dtype in pairs]
        if not torch.compiler.is_compiling() and args and isinstance(args[0], BackwardCFunction) and autocast_is_on():
            args[0].register_prehook(regions.turn_autocast_off)  # type: ignore[attr-defined]
        keywords = dict(zip(kwargs, cast[len(args) :], strict=True))
        result = regions.run_region(
            mark, name, body_with_weights if weight_dtype else body, cast[: len(args)], keywords
        )
        if not torch.compiler.is_compiling() and not torch.jit.is_tracing():
            pointer_writes.copy_back(casts)
        casts.write_back()
        return result

    setattr(under_contract, _DECLARED, terms)
    setattr(under_contract, _BEFORE_SCRIPTING, lambda *_: _refuse_scripting(name))
    return under_contract


class _PointerWrites:
    """Finds out whether one kernel writes to its arguments without torch seeing it."""

    def __init__(self) -> None:
        self._calls_left: float = _CALLS_SEARCHED

    def copy_back(self, casts: Casts) -> None:
        if self._calls_left > 0 and casts.has_copies:
            self._calls_left = math.inf if casts.write_back_unseen() else self._calls_left - 1


def _cast(value: Any, kind: Kind | None, dtype: torch.dtype | None, casts: Casts) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        is_compiled = torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
        if is_compiled and type(tensor) is torch.Tensor and tensor.dtype == target_of(tensor, dtype):
            return tensor  # torch.compile cannot save an alias of an autograd Function's input.
        made = casts.to(tensor, target_of(tensor, dtype))
        if is_compiled and made.dtype != tensor.dtype:
            return made
        # In an exported graph only `.float()` can be told from a cast that happens to change nothing.
        return made.float() if kind not in (ANY, MATCH) and made.dtype == torch.float32 else made

    return map_floats(cast, value)


def _refuse_scripting(name: str) -> None:
    raise CastplanError(
        f"torch.jit.script cannot keep the contract of {name}. Use torch.jit.trace or castplan.convert, or register "
        "the kernel as an operator and give it an op_contract."
    )
