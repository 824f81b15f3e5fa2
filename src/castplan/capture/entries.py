"""One callable part of a model, in the form of a module whose `forward` it is."""

import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import fx, nn

from castplan.base.errors import CastplanError, did_you_mean
from castplan.capture.selecting import OutputChoice
from castplan.inputs.containers import with_objects_boxed
from castplan.process._compat import registries_of

_ENTRY = "_castplan_entry"
_OWNER = "_castplan_owner"
_MOST_LISTED = 12


def as_entry(model: nn.Module, name: str, function: Callable[..., Any]) -> nn.Module:
    """A twin of the model, with the same class, weights and children, that calls `function`. It has no hooks."""
    # Export would run a `GraphModule`'s own graph, so its twin is a plain module.
    twin = object.__new__(nn.Module if isinstance(model, fx.GraphModule) else type(model))
    vars(twin).update(vars(model) | vars(nn.Module()) | registries_of(model))
    vars(twin).update({"training": model.training, "forward": function, _OWNER: model, _ENTRY: name})
    return twin


def method_entry(model: nn.Module, name: str, choice: OutputChoice | None) -> nn.Module:
    """A module whose `forward` calls this method and keeps the chosen outputs. It may be the model itself."""
    if name == "forward" and choice is None:
        return model
    method = model if name == "forward" else _method(model, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        outputs = with_objects_boxed(method(*args, **kwargs))
        return outputs if choice is None else choice.kept_of(outputs)

    call.__signature__ = inspect.signature(method.forward if isinstance(method, nn.Module) else method)  # type: ignore[attr-defined]
    return as_entry(model, name, call)


def name_of(entry: nn.Module) -> str:
    return vars(entry).get(_ENTRY, "forward")


def owner_of(entry: nn.Module) -> nn.Module:
    return vars(entry).get(_OWNER, entry)


def is_attribute(model: nn.Module, path: str) -> bool:
    try:
        attrgetter(path)(model)
    except AttributeError:
        return False
    return True


def _method(model: nn.Module, name: str) -> Callable[..., Any]:
    if isinstance(name, str) and callable(found := getattr(model, name, None)) and not hasattr(nn.Module, name):
        return found
    # A class's own methods come before those that it inherits.
    functions = (
        attribute for cls in type(model).__mro__ for attribute, value in vars(cls).items() if inspect.isfunction(value)
    )
    known = [
        function
        for function in dict.fromkeys(functions)
        if not function.startswith("_") and not hasattr(nn.Module, function)
    ]
    listed = ", ".join(["forward", *known[:_MOST_LISTED]]) + (" and others" if len(known) > _MOST_LISTED else "")
    raise CastplanError(f'The model has no method "{name}".{did_you_mean(str(name), known)} Its methods are: {listed}.')
