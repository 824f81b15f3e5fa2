"""Mappings and dataclasses that torch does not know, as arguments and as results.

Registering the user's classes with torch would change the whole process. Instead each such object travels through
castplan as a `Box`, and becomes itself again where the user's code sees it.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from castplan.base.errors import CastplanError, summary
from castplan.process._compat import pytree


class Box(dict[Any, Any]):
    """The items of a mapping, or the fields of a dataclass, and the class that held them."""

    def __init__(self, kind: type, items: Iterable[tuple[Any, Any]] = ()) -> None:
        super().__init__(items)
        self.kind = kind


pytree.register_pytree_node(
    Box,
    lambda box: (list(box.values()), (box.kind, tuple(box))),
    lambda values, context: Box(context[0], zip(context[1], values, strict=True)),
    flatten_with_keys_fn=lambda box: (
        [(pytree.MappingKey(key), value) for key, value in box.items()],
        (box.kind, tuple(box)),
    ),
)


def items_of(value: Any) -> Mapping[Any, Any] | None:
    """What a mapping, a dataclass or a namespace holds. It is None for anything else."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if not dataclasses.is_dataclass(value) or isinstance(value, type | nn.Module):
        return None
    fields = {
        field.name: getattr(value, field.name) for field in dataclasses.fields(value) if hasattr(value, field.name)
    }
    return fields | getattr(value, "__dict__", {})  # `__post_init__` may have added attributes.


def class_of(value: Any) -> type:
    return value.kind if isinstance(value, Box) else type(value)


def boxed(tree: Any) -> Any:
    def box(leaf: Any) -> Any:
        items = items_of(leaf)
        return leaf if items is None else Box(type(leaf), ((key, boxed(value)) for key, value in items.items()))

    is_plain = all(items_of(leaf) is None for leaf in pytree.tree_leaves(tree))
    return tree if is_plain else pytree.tree_map(box, tree)


def with_objects_boxed(tree: Any) -> Any:
    """Also boxes each plain object that holds tensors, such as the distribution that an encoder returns."""

    def is_output_class(node: Any) -> bool:
        return isinstance(node, Mapping) and hasattr(node, "__dataclass_fields__")

    def box(leaf: Any) -> Any:
        if is_output_class(leaf):  # Some libraries register such a class with no names for its fields.
            return Box(type(leaf), ((key, with_objects_boxed(value)) for key, value in leaf.items()))
        fields = {} if isinstance(leaf, Tensor | nn.Module | type) else getattr(leaf, "__dict__", {})
        return Box(type(leaf), fields.items()) if any(isinstance(field, Tensor) for field in fields.values()) else leaf

    return pytree.tree_map(box, boxed(tree), is_leaf=is_output_class)


def unboxed(tree: Any) -> Any:
    def is_box(node: Any) -> bool:
        return isinstance(node, Box)

    def unbox(leaf: Any) -> Any:
        return _rebuilt(leaf.kind, {key: unboxed(value) for key, value in leaf.items()}) if is_box(leaf) else leaf

    return pytree.tree_map(unbox, tree, is_leaf=is_box) if any(map(is_box, pytree.tree_leaves(tree, is_box))) else tree


def holds_a_box(structure: pytree.TreeSpec) -> bool:
    return structure.type is Box or any(map(holds_a_box, structure.children()))


def _rebuilt(kind: Any, items: dict[Any, Any]) -> Any:
    if not issubclass(kind, Mapping):
        rebuilt = kind.__new__(kind)  # The constructor would run `__post_init__` on its own results.
        for name, value in items.items():
            object.__setattr__(rebuilt, name, value)
        return rebuilt
    try:
        return kind(**items) if hasattr(kind, "__dataclass_fields__") else kind(items)
    except Exception as error:  # The constructor is the user's code.
        raise CastplanError(
            f"A {kind.__name__} cannot be made from a dict of its items ({summary(error)}). Use a dict instead, or "
            "register the class with torch.utils._pytree.register_pytree_node."
        ) from error
