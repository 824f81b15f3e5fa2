"""The private torch API that more than one part of castplan needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "TorchDispatchMode",
    "autocast_disabled",
    "autocast_is_on",
    "defining_module",
    "leaves_with_paths",
    "pytree",
]

autocast_is_on = torch._C._is_any_autocast_enabled
autocast_disabled = torch._C._DisableAutocast


def defining_module(operator: str) -> str | None:
    """The Python module that registered `library::name` with `torch.library`, if that is known."""
    definition = torch._library.custom_ops.OPDEFS.get(operator)
    return definition._init_fn.__module__ if definition else None


def leaves_with_paths(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[tuple[Any, Any]]:
    try:
        return pytree.tree_leaves_with_path(tree, is_leaf)
    except ValueError:  # a class was registered without names for its children
        leaves = pytree.tree_leaves(tree, is_leaf)
        return [((pytree.SequenceKey(index),), leaf) for index, leaf in enumerate(leaves)]
