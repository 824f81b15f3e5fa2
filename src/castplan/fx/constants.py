"""Does the work that depends on weights alone once, at conversion, and stores the results as weights.

Scales and batch norms are written as ordinary FP32 ops on weights, so this one pass removes them too.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from networkx.utils import UnionFind
from torch import fx

from castplan.base.log import caught
from castplan.fx import nodes
from castplan.fx.clean import remove_dead_code
from castplan.fx.simplify import is_pure, untouchable
from castplan.weights.store import Kind, Weight, memory_of

Stored = tuple[Weight, torch.dtype]


class Folder:
    """Remembers its last results, because a search folds the same expressions in trial after trial."""

    def __init__(self, device: torch.device, fetch: Callable[[Weight, torch.dtype], torch.Tensor]) -> None:
        self._device, self._fetch = device, fetch
        self._sizes: dict[str, int | None] = {}  # None means that the expression cannot be stored.
        self._tensors: dict[str, torch.Tensor] = {}

    def fold(self, graph: fx.Graph, weights: Mapping[fx.Node, Stored], growth: float) -> dict[fx.Node, Stored]:
        """Returns the weights that the graph reads afterwards. They may grow by the share `growth`."""
        keys = _expressions(graph, weights)
        allowance = growth * sum(map(_size, weights.values()))
        copies = Counter(memory_of(weight.tensor) for weight, _ in weights.values())
        result = dict(weights)
        for group in _groups(keys):
            ends = [node for node in group if any(user not in keys for user in node.users)]
            ends = list(dict.fromkeys(map(nodes.base_of, ends)))  # Views are free, and keep tied weights tied.
            made = [node for node in ends if node not in weights]
            sources = [weights[node] for node in group if node in weights and node not in ends]
            freed = sum(_size(source) for source in sources if copies[memory_of(source[0].tensor)] == 1)
            evaluate = self._evaluator(keys, weights)
            sizes = [self._size_of(keys[node], node, evaluate) for node in made]
            if None in sizes or (cost := sum(filter(None, sizes)) - freed) > allowance:
                continue
            allowance -= max(cost, 0)
            for node, tensor, origin in [(node, evaluate(node), _first_weight(node, weights)) for node in made]:
                self._tensors[keys[node]] = tensor
                with graph.inserting_before(next(iter(graph.nodes))):
                    placeholder = graph.placeholder(f"weight_folded_{len(result)}")
                result[placeholder] = _named(tensor, keys[node], origin, result.values()), tensor.dtype
                node.replace_all_uses_with(placeholder)
        remove_dead_code(graph)
        self._tensors = {weight.recipe: weight.tensor for weight, _ in result.values() if weight.recipe}
        return {node: result[node] for node in graph.find_nodes(op="placeholder") if node in result}

    def _evaluator(self, keys: Mapping[fx.Node, str], weights: Mapping[fx.Node, Stored]) -> Callable[[fx.Node], Any]:
        # A recursive closure would be a cycle, and would keep every FP32 step until the next collection.
        return partial(self._evaluate, keys, weights, {})

    def _evaluate(
        self, keys: Mapping[fx.Node, str], weights: Mapping[fx.Node, Stored], known: dict[fx.Node, Any], node: Any
    ) -> Any:
        if node in weights:
            return self._fetch(*weights[node])
        if keys[node] in self._tensors:
            return self._tensors[keys[node]]
        if node not in known:
            args, kwargs = nodes.map_arguments(node, lambda source, _: self._evaluate(keys, weights, known, source))
            known[node] = node.target(*args, **kwargs)
        return known[node]

    def _size_of(self, key: str, node: fx.Node, evaluate: Callable[[fx.Node], Any]) -> int | None:
        if key not in self._sizes:
            try:
                value = evaluate(node)
            except RuntimeError:
                caught("%s is not folded. It will fail again in the run, where the search can blame its op.", node)
                value = None
            is_plain = isinstance(value, torch.Tensor) and value.layout == torch.strided
            self._sizes[key] = value.nbytes if is_plain and value.device == self._device else None
        return self._sizes[key]


def _expressions(graph: fx.Graph, weights: Mapping[fx.Node, Stored]) -> dict[fx.Node, str]:
    """For each constant node, a digest of how it is computed."""
    private = untouchable(graph)
    keys = {node: f"{weight.names} {dtype}" for node, (weight, dtype) in weights.items() if node not in private}
    for node in graph.nodes:
        is_constant = is_pure(node) and all(source in keys for source in node.all_input_nodes)
        if is_constant and nodes.base_of(node) not in private and not node.meta.get(nodes.WIDENS):
            text = repr((node.target, fx.map_arg((node.args, node.kwargs), keys.__getitem__)))
            keys[node] = hashlib.sha256(text.encode()).hexdigest()
    return keys


def _groups(constants: Mapping[fx.Node, str]) -> list[list[fx.Node]]:
    """The connected parts that compute something, in the graph's order."""
    parts = UnionFind()
    for node in constants:
        parts.union(node, *node.all_input_nodes)
    groups: dict[fx.Node, list[fx.Node]] = {}
    for node in constants:
        groups.setdefault(parts[node], []).append(node)
    return [group for group in groups.values() if any(nodes.base_of(node).op != "placeholder" for node in group)]


def _first_weight(node: fx.Node, weights: Mapping[fx.Node, Stored]) -> Weight | None:
    while node not in weights and node.all_input_nodes:
        node = nodes.first_input(node)
    return weights[node][0] if node in weights else None


def _named(tensor: torch.Tensor, recipe: str, origin: Weight | None, others: Iterable[Stored]) -> Weight:
    """A folded weight gets a new name, so that the original's state dict cannot be loaded over it."""
    taken = {name for weight, _ in others for name in weight.names}
    name = stem = f"{origin.names[0] if origin else 'constant'}_folded"
    number = 1
    while name in taken:
        name, number = f"{stem}{number}", number + 1
    return Weight((name,), tensor, origin.kind if origin else Kind.CONSTANT, recipe)


def _size(stored: Stored) -> int:
    return stored[0].tensor.numel() * stored[1].itemsize
