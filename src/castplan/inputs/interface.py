"""How a captured graph is called: from the model's own arguments to flat inputs, checked, and back."""

import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NoReturn

import torch

from castplan._pickles import stored_as
from castplan.base.errors import CaptureError, CastplanError, did_you_mean
from castplan.inputs.conditions import axes_in, holds
from castplan.inputs.containers import Box, items_of, unboxed
from castplan.inputs.samples import Batch
from castplan.inputs.sentences import sentence
from castplan.inputs.sizes import Sizes, shapes_of
from castplan.inputs.whole_batches import spread
from castplan.process._compat import not_compiled, pytree

_ABSENT = inspect.Parameter.empty
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@stored_as("converted input")
@dataclass(frozen=True)
class Slot:
    """One flat input: a tensor, a free integer, or a fixed value."""

    name: str
    dtype: torch.dtype | None = None
    rank: int = 0
    fixed: Any = _ABSENT
    any_float: bool = False  # Whether other float dtypes are cast instead of refused.

    @property
    def is_fixed(self) -> bool:
        return self.fixed is not _ABSENT

    def admit(self, value: Any) -> Any:
        """The slow path, for anything but a tensor that fits."""
        if self.dtype is None:
            if _same(value, self.fixed) if self.is_fixed else isinstance(value, int):
                return value
            wanted = repr(self.fixed) if self.is_fixed else "an integer"
            raise CastplanError(
                f"{self.name} is {_describe(value)}, but the graph was captured for {wanted}. Arguments that "
                "are not tensors are fixed: pass that value, or convert once for each."
            )
        is_tensor = isinstance(value, torch.Tensor)
        if is_tensor and self.any_float and value.is_floating_point() and value.dim() == self.rank:
            return value.to(self.dtype)
        raise CastplanError(
            f"{self.name} is {_describe(value)}, but the graph was captured for a {self.rank}-D {self.dtype} "
            "tensor. Convert it to that."
        )


@stored_as("converted interface")
@dataclass(frozen=True)
class Interface:
    signature: inspect.Signature
    positional: tuple[str, ...]  # The names that positional arguments take.
    arguments: Mapping[str, pytree.TreeSpec | None]  # The captured arguments, each with its structure if it is nested.
    by_position: int  # How many of those the example gave by position.
    defaults: Mapping[str, Any]
    slots: tuple[Slot, ...]
    sizes: Sizes
    output_structure: pytree.TreeSpec
    returns_boxes: bool = False  # Whether the result holds containers that torch does not know.
    # The model was seen to act on these, which the graph cannot.
    distinct: tuple[tuple[int, int], ...] = ()  # Pairs of flat inputs that must not be one tensor.
    ordered: frozenset[str] = frozenset()  # The arguments whose mappings must keep the order of their keys.
    keyword_order: tuple[str, ...] = ()  # The order that the arguments in `**kwargs` must keep.

    def __getstate__(self) -> dict[str, Any]:
        """torch's own classes for structures come and go, so a pickle holds tuples."""
        arguments = {name: _as_tuples(structure) for name, structure in self.arguments.items()}
        return vars(self) | {"arguments": arguments, "output_structure": _as_tuples(self.output_structure)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = {name: _from_tuples(structure) for name, structure in state["arguments"].items()}
        vars(self).update(state, arguments=arguments, output_structure=_from_tuples(state["output_structure"]))

    @property
    def names(self) -> list[str]:
        """The name of each flat input."""
        return [slot.name for slot in self.slots]

    @property
    def takes_whole_batches(self) -> bool:
        """Whether a lone mapping or tuple must be a whole batch, because the model's first argument is not nested."""
        return not self.positional or self.arguments.get(self.positional[0]) is None

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        if len(args) == 1 and not isinstance(args[0], torch.Tensor) and self.takes_whole_batches:
            args, kwargs = spread(args, kwargs)
        inputs = self.gather(args, kwargs)
        if not self.sizes.accept(shapes_of(inputs)):
            self._refuse_sizes(inputs)
        for first, second in self.distinct:
            if inputs[first] is inputs[second]:
                raise CastplanError(
                    f"{self.names[first]} and {self.names[second]} are one tensor. The model computes something else "
                    "then, and the graph holds only what it does for two. Pass a clone if you mean that, or else "
                    "convert a module that takes the tensor once."
                )
        if self.keyword_order and tuple(name for name in kwargs if name in self.keyword_order) != self.keyword_order:
            raise CastplanError(
                "The model's result depends on the order of its keyword arguments, and the graph was captured for "
                f"{', '.join(self.keyword_order)}. Pass them in that order, or convert once for each order."
            )
        return inputs

    def result(self, outputs: Sequence[Any]) -> Any:
        """The graph's flat outputs, in the model's own containers."""
        result = self.output_structure.unflatten(outputs)
        return unboxed(result) if self.returns_boxes else result

    def gather(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Flatten and check everything but the sizes."""
        given = by_name(self.positional, args, kwargs)
        inputs = []
        for name, structure in self.arguments.items():
            value = given.pop(name) if name in given else self._default(name, given)
            if structure is None:
                inputs.append(value)
            else:
                inputs += _flatten_like(structure, name, value, name in self.ordered)
        for name, value in given.items():
            if not _same(value, self.defaults.get(name, _ABSENT)):
                raise CastplanError(
                    f'The graph was captured without the argument "{name}".{did_you_mean(name, self.arguments)} '
                    f"Pass only {', '.join(self.arguments)}, or convert with samples that all include it."
                )
        return [
            value
            if isinstance(value, torch.Tensor) and value.dtype == slot.dtype and value.dim() == slot.rank
            else slot.admit(value)
            for slot, value in zip(self.slots, inputs, strict=True)
        ]

    def by_argument(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """The inverse of `flatten`: each argument by its name, nested as it was in the example."""
        remaining = iter(inputs)
        return {
            name: next(remaining) if structure is None else structure.unflatten(islice(remaining, structure.num_leaves))
            for name, structure in self.arguments.items()
        }

    def batch_of(self, inputs: Sequence[Any]) -> Batch:
        """The arguments in the calling convention of the example."""
        return self.as_batch(self.by_argument(inputs))

    def as_batch(self, arguments: Mapping[str, Any]) -> Batch:
        named = list(arguments.items())
        return Batch(tuple(value for _, value in named[: self.by_position]), dict(named[self.by_position :]))

    def size_limits(self) -> list[str]:
        return self.sizes.described(self.names)

    def _default(self, name: str, given: Mapping[str, Any]) -> Any:
        if name not in self.defaults:
            stray = sorted(given.keys() - self.arguments.keys())
            instead = f" Given instead: {', '.join(stray)}." if stray else ""
            raise CastplanError(
                f'The argument "{name}" is missing.{instead} '
                f"The graph was captured with {', '.join(self.arguments)}: pass them all."
            )
        return self.defaults[name]

    @not_compiled  # torch.compile cannot trace sympy.
    def _refuse_sizes(self, inputs: Sequence[Any]) -> NoReturn:
        names, shapes = self.names, shapes_of(inputs)
        broken = next(part for part in self.sizes.region_of(shapes) if not holds(part, shapes))
        involved = sorted({index for index, _ in axes_in(broken)})
        actual = " and ".join(f"{names[index]} has shape {tuple(inputs[index].shape)}" for index in involved)
        raise CastplanError(
            f"{sentence(broken, names)}, but {actual or 'that is false here'}. The graph was captured for those sizes "
            "only. Pad or resize the input, or convert separately for this size."
        )


def positional_names(signature: inspect.Signature, count: int) -> tuple[str, ...]:
    """Names for positional arguments. `*args` is spelled out as args_0, args_1, up to `count` in all."""
    parameters = signature.parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind in _BY_POSITION]
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{index}" for index in range(count - len(names))]
    return tuple(names)


def by_name(positional: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if len(args) > len(positional):
        raise CastplanError(
            f"{len(args)} positional arguments were given, but the model takes {len(positional)} "
            f"({', '.join(positional)}). If the surplus is labels, leave them out: "
            f"samples=(batch[:{len(positional)}] for batch in loader)."
        )
    given = dict(zip(positional, args, strict=False))
    for name, value in kwargs.items():
        if name in given:
            raise CastplanError(f'The argument "{name}" was given both by position and by name. Remove one.')
        given[name] = value
    return given


def _as_tuples(structure: pytree.TreeSpec | None) -> tuple[Any, ...] | None:
    if structure is None or structure.is_leaf():
        return None if structure is None else ()
    container = "box" if structure.type is Box else structure.type
    return container, structure.context, [_as_tuples(child) for child in structure.children()]


def _from_tuples(stored: Any) -> Any:
    if not isinstance(stored, tuple):  # It is None, or torch's own structure in a released pickle.
        return stored
    if not stored:
        return pytree.tree_structure(0)
    container, context, children = stored
    return pytree.TreeSpec(Box if container == "box" else container, context, list(map(_from_tuples, children)))


def _flatten_like(structure: pytree.TreeSpec, name: str, value: Any, in_order: bool) -> list[Any]:
    if structure.is_leaf():
        return [value]
    keys = _keys_of(structure)
    if keys is not None:
        children = _values_under(keys, name, value, in_order)
    elif structure.type in (tuple, list):  # DataLoader turns tuples into lists, and most models take either.
        if type(value) not in (tuple, list) or len(value) != structure.num_children:
            raise _nested_otherwise(name, f"a {structure.type.__name__} of {structure.num_children}", value)
        children = value
    else:
        children, found = pytree.tree_flatten(value, is_leaf=lambda node: node is not value)
        if (found.type, found.context, len(children)) != (structure.type, structure.context, structure.num_children):
            raise _nested_otherwise(name, f"a {structure.type.__name__} with the same fields", value)
    pairs = zip(structure.children(), children, strict=True)
    return [leaf for inner, child in pairs for leaf in _flatten_like(inner, name, child, in_order)]


def _keys_of(structure: pytree.TreeSpec) -> Sequence[Any] | None:
    if structure.type is Box or structure.type is defaultdict:
        return structure.context[1]
    return structure.context if structure.type is dict or structure.type is OrderedDict else None


def _values_under(keys: Sequence[Any], name: str, value: Any, in_order: bool) -> list[Any]:
    """One kind of mapping stands for another, as a tokenizer's output does for a dict."""
    items = value if type(value) is dict else items_of(value)
    if items is None or len(items) != len(keys) or not all(key in items for key in keys):
        raise _nested_otherwise(name, f"the keys {list(keys)}", value)
    if in_order and list(items) != list(keys):
        raise CastplanError(
            f"The model's result depends on the order of the keys in {name}. The graph was captured for {list(keys)}, "
            f"but was given {list(items)}. Keep that order, or convert once for each."
        )
    return [items[key] for key in keys]


def _nested_otherwise(name: str, wanted: str, value: Any) -> CaptureError:
    items = items_of(value)
    length = f" of {len(value)}" if isinstance(value, tuple | list) else ""
    found = _describe(value) + length if items is None else f"the keys {list(items)}"
    return CaptureError(
        f"{name} is not nested as it was when the graph was captured (it had {wanted}, and now has {found}). "
        "Keep its containers, keys and lengths the same, or convert once for each."
    )


def _same(value: Any, other: Any) -> bool:
    if isinstance(value, torch.Tensor) or isinstance(other, torch.Tensor):
        return False
    return value is other or (type(value) is type(other) and value == other)


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dim()}-D {value.dtype} tensor"
    return repr(value) if isinstance(value, int | float | str | None) else f"a {type(value).__name__}"
