"""Lets a result be called with a batch as the samples gave it, and not only with that batch's parts."""

from collections.abc import Mapping, Sequence
from typing import Any


def spread(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Unpacks a lone mapping, tuple or list into arguments. The model's own first argument must be none of those."""
    if len(args) != 1 or kwargs:
        return args, kwargs
    if isinstance(args[0], Mapping):
        return (), args[0]
    return (args[0] if isinstance(args[0], tuple | list) else args), kwargs
