"""Lets a trial start where it first differs from an earlier one, instead of at the inputs."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from cachetools import LRUCache
from torch import fx

from castplan.fx import nodes
from castplan.fx.execute import Executor
from castplan.fx.simplify import is_random
from castplan.process._compat import pytree

_STOPS = 16  # The number of places in one run at which a snapshot is taken.

Snapshot = dict[int, Any]  # The values that later ops still need, by the positions of the ops that made them.


def new_snapshots(budget: int) -> "LRUCache[Hashable, Snapshot]":
    """A cache of the most recently used snapshots that fit in `budget` bytes."""
    return LRUCache(budget, getsizeof=_size)


class Resuming(Executor):
    def __init__(
        self, graph: fx.Graph, placeholders: Sequence[Hashable], emulate: bool, snapshots: LRUCache, spacing: int
    ) -> None:
        """`placeholders` tells what each one holds. `spacing` is the same for every plan of one model."""
        super().__init__(graph, emulate=emulate)
        self._snapshots = snapshots
        self._ops = [node for node in graph.nodes if node.op != "placeholder"]
        self._positions = {node: position for position, node in enumerate(self._ops)}
        contents = dict(zip(graph.find_nodes(op="placeholder"), placeholders, strict=True))
        names: Mapping[fx.Node, Any] = self._positions | contents
        last_write = {nodes.base_of(written): i for i, op in enumerate(self._ops) for written in nodes.written_by(op)}

        # For each op after which a run may stop: a digest of all the ops so far, and the values still needed.
        self._stops: dict[fx.Node, tuple[bytes, list[fx.Node]]] = {}
        digest, is_due = hashlib.sha256(bytes([emulate])), False
        live: dict[fx.Node, int] = {}
        for position, op in enumerate(self._ops):
            if not _is_repeatable(op):
                break
            digest.update(repr((op.target, fx.map_arg((op.args, op.kwargs), names.__getitem__))).encode())
            live[op] = max(map(self._positions.__getitem__, op.users), default=position)
            is_due = is_due or (position + 1) % max(spacing // _STOPS, 1) == 0
            if is_due:
                live = {node: last_read for node, last_read in live.items() if last_read > position}
                if all(last_write.get(nodes.base_of(node), -1) <= position for node in live):
                    self._stops[op], is_due = (digest.digest(), list(live)), False

    def resume(self, batch: int, *arguments: Any) -> Any:
        """`batch` is the number of the batch that the arguments come from."""
        self._batch = batch
        for stop, (digest, live) in reversed(self._stops.items()):
            snapshot = self._snapshots.get((batch, digest))
            if snapshot is not None and all(self._positions[node] in snapshot for node in live):
                done = {op: snapshot.get(i) for i, op in enumerate(self._ops[: self._positions[stop] + 1])}
                return self.run(*arguments, initial_env=done)
        return self.run(*arguments)

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if node in self._stops:
            digest, live = self._stops[node]
            values = {self._positions[value]: result if value is node else self.env[value] for value in live}
            if _size(values) <= self._snapshots.maxsize:
                self._snapshots[self._batch, digest] = values
        return result


def _is_repeatable(node: fx.Node) -> bool:
    """False if skipping it would lose something: random numbers, a write that outlives it, or unknown effects."""
    name = nodes.name_of(node)
    if node.op != "call_function" or (name and (not name.startswith("aten::") or is_random(node))):
        return False
    return all(nodes.base_of(target).op != "placeholder" for target in nodes.written_by(node))


def _size(snapshot: Snapshot) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in pytree.tree_leaves(list(snapshot.values())))
