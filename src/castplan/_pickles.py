"""How castplan's modules are pickled: as plain data and calls of `restore`, the only name of ours in a pickle.

A class or function that a module holds has a kind, which never changes, so its code is free to move or be renamed.
Its attributes are part of the format. A change that old ones cannot follow needs a `__setstate__` or a new version.
"""

import copyreg
from collections.abc import Callable
from enum import Enum
from importlib import import_module
from typing import Any, Literal, TypeVar

from castplan.base.errors import CastplanError

VERSION = 1
Stored = TypeVar("Stored", bound=Callable[..., Any])

# By the first word of a kind, the module whose import registers it.
_HOMES = {
    "converted": "castplan.fx.methods",
    "integer": "castplan.weights.layers",
    "onnx": "castplan.capture.onnx.module",
    "pinned": "castplan.contracts.pins",
    "prepared": "castplan.kernels.registry",
    "served": "castplan.eager.serving",
    "unchanged": "castplan.capture.unchanged",
}
_BY_KIND: dict[str, Any] = {}
KINDS: dict[Any, str] = {}


def restore(version: int, kind: str, how: Literal["itself", "blank", "call"], *arguments: Any) -> Any:
    """Stored pickles call this, so its module, name and arguments must stay as they are."""
    if version <= VERSION and (home := _HOMES.get(kind.split()[0])):
        import_module(home)
    if version > VERSION or kind not in _BY_KIND:
        raise CastplanError(
            f"This pickle was made by a newer castplan (it has a {kind!r} of version {version}; this one reads up to "
            f"{VERSION}). Upgrade castplan, or convert the model again."
        )
    maker = _BY_KIND[kind]
    if how == "itself":
        return maker
    return maker.__new__(maker) if how == "blank" else maker(*arguments)


def stored_as(kind: str) -> Callable[[Stored], Stored]:
    """Gives a class or a function its kind. The instances of a class then pickle through `restore`."""

    def register(maker: Stored) -> Stored:
        _BY_KIND[kind], KINDS[maker] = maker, kind
        if isinstance(maker, type):
            copyreg.pickle(maker, _reduced)
        return maker

    return register


def call_of(maker: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """What a `__reduce__` returns to have this class or function called."""
    return restore, (VERSION, KINDS[maker], "call", *arguments)


def source_of(function: Callable[..., Any]) -> str:
    """An expression that gives the function, for generated code that is stored as text."""
    return f"__import__({__name__!r}, fromlist=['restore']).restore({VERSION}, {KINDS[function]!r}, 'itself')"


def _reduced(instance: Any) -> Any:
    """The instance's own way to be pickled, with `restore` in place of its class."""
    if isinstance(instance, Enum):
        return call_of(type(instance), instance.value)
    maker, arguments, *state = instance.__reduce_ex__(2)
    if maker is copyreg.__newobj__:  # type: ignore[attr-defined]
        maker, *arguments = arguments
        if not isinstance(instance, tuple):  # It is filled afterwards, so its state may lead back to it.
            return restore, (VERSION, KINDS[maker], "blank"), *state
    return *call_of(maker, *arguments), *state
