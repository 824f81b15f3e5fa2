"""Chooses among a model's outputs by name, glob or index."""

import dataclasses
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate, pairwise
from typing import Any

from castplan.base.errors import CastplanError, did_you_mean, first_few
from castplan.inputs.containers import Box, boxed
from castplan.metrics.outputs import named_outputs
from castplan.process._compat import pytree

Selector = int | str
_MOST_LISTED = 12


def leaves_selected(outputs: Any, selector: Selector) -> list[int]:
    """The places of the selected leaves. An index counts the parts of the outermost container."""
    structure = pytree.tree_structure(boxed(outputs))
    if isinstance(selector, int):
        children = [structure] if structure.is_leaf() else structure.children()
        ends = [0, *accumulate(child.num_leaves for child in children)]
        parts = [list(range(start, end)) for start, end in pairwise(ends)]
        return parts[selector] if -len(parts) <= selector < len(parts) else []
    pattern = _dotted(selector)
    names = (_dotted(name) for name, _ in named_outputs(outputs))
    return [n for n, name in enumerate(names) if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]


def no_such_output(selector: Selector, names: Sequence[str]) -> str:
    hint = did_you_mean(selector, names) if isinstance(selector, str) else ""
    return f"The model has no output {selector!r}.{hint} Its outputs are: {first_few(names, _MOST_LISTED)}."


class OutputChoice:
    """What `outputs=` keeps. It learns what there is to choose from as the model runs."""

    def __init__(self, outputs: Selector | Sequence[Selector]) -> None:
        self._selectors: Any = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
        if not self._selectors or not all(type(selector) in (int, str) for selector in self._selectors):
            raise CastplanError(f"outputs must be a name, a glob or an index, or a list of those, not {outputs!r}.")
        self._names: dict[str, None] = {}
        self._matched: set[Selector] = set()

    def kept_of(self, outputs: Any) -> Any:
        """If nothing is selected, the selectors are for another method, and this one keeps all its outputs."""
        selected = {selector: leaves_selected(outputs, selector) for selector in self._selectors}
        named = named_outputs(outputs)
        kept = {place for places in selected.values() for place in places if named[place][1] is not None}
        self._names |= {name: None for name, leaf in named if leaf is not None}
        self._matched |= {selector for selector, places in selected.items() if kept.intersection(places)}
        return _pruned(outputs, (place in kept for place in range(len(named))))[0] if kept else outputs

    def check(self) -> None:
        for selector in self._selectors:
            if self._names and selector not in self._matched:
                raise CastplanError(no_such_output(selector, list(self._names)))


def _dotted(name: str) -> str:
    """`output[1]['boxes']` is also `output.1.boxes`, which a glob can match."""
    return re.sub(r"""\[['"]?([^]'"]*)['"]?]""", r".\1", name)


def _pruned(tree: Any, is_kept: Iterator[bool]) -> tuple[Any, bool]:
    """The tree with only the kept leaves, and whether any is left.

    Plain containers get shorter, and a class with fields holds None.
    """
    if pytree.tree_is_leaf(tree):
        return tree, next(is_kept)
    children, structure = pytree.tree_flatten(tree, is_leaf=lambda node: node is not tree)
    parts = [_pruned(child, is_kept) for child in children]
    is_left = any(kept for _, kept in parts)
    if type(tree) in (tuple, list):
        return type(tree)(part for part, kept in parts if kept), is_left
    if isinstance(tree, Box) and issubclass(tree.kind, Mapping):
        fields = getattr(tree.kind, "__dataclass_fields__", {})
        needed = {name for name, field in fields.items() if field.default is dataclasses.MISSING}
        items = (
            (key, part if kept else None)
            for key, (part, kept) in zip(tree, parts, strict=True)
            if kept or key in needed
        )
        return Box(tree.kind, items), is_left
    if type(tree) in (dict, OrderedDict):
        return type(tree)((key, part) for key, (part, kept) in zip(tree, parts, strict=True) if kept), is_left
    return structure.unflatten([part if kept else None for part, kept in parts]) if is_left else None, is_left
