"""Records what a model's Python objects hold, to see what a forward pass changed and to put it back."""

import copy
import random
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from castplan.process._compat import MODULE_REGISTRIES

# A model may point to a trainer or a data set. These limits keep the walk near the model itself.
_DEEPEST = 4
_MOST_ITEMS = 10_000
_LARGEST_ARRAY_BYTES = 64 << 20

_ABSENT = object()


class Change(NamedTuple):
    path: str  # For example `encoder.history`.
    holder: Any  # The container that changed. For an attribute, it is its owner's `__dict__`.
    key: Any  # The key in that container, if it is a dict.

    @property
    def value(self) -> Any:
        return self.holder.get(self.key) if isinstance(self.holder, dict) else self.holder


class Snapshot:
    """Covers attributes, containers, helper objects, arrays and random generators. It only lists the tensors."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[torch.Tensor, str] = {}
        self._containers: list[tuple[str, Any, Any]] = []  # Each has its path, itself and a shallow copy.
        self._arrays: list[tuple[str, numpy.ndarray, numpy.ndarray]] = []
        self._rewinds: list[Callable[[], Any]] = []
        pending: deque[tuple[str, Any, int]] = deque([("", model, 0)])
        seen = set()
        while pending:
            path, value, depth = pending.popleft()
            if id(value) not in seen and depth <= _DEEPEST:
                seen.add(id(value))
                for name, child in self._record(path, value):
                    if not isinstance(child, str | int | float | None):
                        pending.append((name, child, 0 if isinstance(child, nn.Module) else depth + 1))

    def changes(self) -> Iterator[Change]:
        for path, holder, before in self._containers:
            if isinstance(holder, dict) and not _holds_the_same(holder, before):
                keys = (key for key in before | dict(holder) if before.get(key, _ABSENT) is not _at(holder, key))
                yield from (Change(_joined(path, key), holder, key) for key in keys)
            elif not _holds_the_same(holder, before):
                yield Change(path, holder, None)
        for path, array, before in self._arrays:
            if array.tobytes() != before.tobytes():
                yield Change(path, array, None)

    def restore(self) -> None:
        for _, holder, before in self._containers:
            if not _holds_the_same(holder, before):
                holder.clear()
                (holder.update if isinstance(holder, dict | set) else holder.extend)(before)
        for _, array, before in self._arrays:
            if array.tobytes() != before.tobytes():
                array[...] = before
        for rewind in self._rewinds:
            rewind()

    def _record(self, path: str, value: Any) -> list[tuple[str, Any]]:
        """Returns what the value holds, each with its path."""
        if isinstance(value, torch.Tensor):
            self.tensors[value] = path
        elif isinstance(value, dict):
            self._containers.append((path, value, before := dict(value)))
            return [(_joined(path, key), child) for key, child in before.items()] if len(before) <= _MOST_ITEMS else []
        elif isinstance(value, list | deque | set | tuple):
            if not isinstance(value, tuple):
                self._containers.append((path, value, list(value)))
            return [(f"{path}[{i}]", child) for i, child in enumerate(value)] if len(value) <= _MOST_ITEMS else []
        elif isinstance(value, numpy.ndarray):
            if value.flags.writeable and value.nbytes <= _LARGEST_ARRAY_BYTES:
                self._arrays.append((path, value, value.copy()))
        elif rewind := _rewind_of(value):
            self._rewinds.append(rewind)
        elif _belongs_to_the_model(value):
            return self._record(path, vars(value))
        return []


def _at(holder: dict[Any, Any], key: Any) -> Any:
    return dict.get(holder, key, _ABSENT)


def _holds_the_same(holder: Any, before: Any) -> bool:
    """Items are compared by identity, because they may be tensors."""
    if len(holder) != len(before):
        return False
    if isinstance(holder, dict):
        return all(_at(holder, key) is value for key, value in before.items())
    return all(now is then for now, then in zip(holder, before, strict=True))


def _joined(path: str, key: Any) -> str:
    if key in MODULE_REGISTRIES:
        return path
    return f"{path}.{key}".lstrip(".") if isinstance(key, str) else f"{path}[{key!r}]"


def _rewind_of(value: Any) -> Callable[[], Any] | None:
    if isinstance(value, torch.Generator | numpy.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, numpy.random.Generator):
        return partial(setattr, value.bit_generator, "state", copy.deepcopy(value.bit_generator.state))
    return partial(value.setstate, value.getstate()) if type(value) is random.Random else None


def _belongs_to_the_model(value: Any) -> bool:
    """Loggers, queues and other objects of the standard library may be shared with other threads."""
    if isinstance(value, nn.Module | SimpleNamespace | UserDict | UserList):
        return True
    package = str(type(value).__module__).partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or package in ("torch", "castplan")
    return not is_foreign and not isinstance(value, type) and type(getattr(value, "__dict__", None)) is dict
