"""Cast placement as a minimum cut.

Each variable is low or FP32. Being low earns its saving, and a tensor costs one cast unless its maker and
all its readers agree. The low side of the smallest minimum cut is the best choice with the fewest low
variables. That choice is unique, so it does not depend on the order in which the flow is found.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import networkx as nx
from networkx.algorithms.flow import boykov_kolmogorov

Variable = Hashable
Edge = tuple[Variable, Variable, int | None]  # An edge with no capacity cannot be cut.

# These stand in for any variable whose side is already settled.
LOW: Variable = "low"
HIGH: Variable = "high"


@dataclass(frozen=True)
class Problem:
    savings: Mapping[Variable, int]  # What each earns by being low, which may be negative.
    casts: Sequence[tuple[frozenset[Variable], int]]  # A maker and its readers, and the cost if they disagree.
    requires: Sequence[tuple[Variable, Variable]]  # The first may be low only if the second is.


def place(problem: Problem) -> set[Variable]:
    """The variables that are low in the cheapest assignment."""
    return {variable for part in _parts(_edges(problem)) for variable in _low_side(part)} & set(problem.savings)


def _edges(problem: Problem) -> list[Edge]:
    edges: list[Edge] = [(first, second, None) for first, second in problem.requires]
    for variable, saving in problem.savings.items():
        edges.append((LOW, variable, saving) if saving > 0 else (variable, HIGH, -saving))
    for index, (members, cost) in enumerate(problem.casts):
        if len(members) > 1 and not {LOW, HIGH} <= members:
            # All members lead into one edge and back out, so any disagreement cuts it exactly once.
            entry, exit_ = ("entry", index), ("exit", index)
            edges.append((entry, exit_, cost))
            edges += [(member, entry, None) for member in members]
            edges += [(exit_, member, None) for member in members]
    return [edge for edge in edges if edge[0] != HIGH and edge[1] != LOW and edge[2] != 0]


def _parts(edges: list[Edge]) -> list[frozenset[Edge]]:
    """Settled ops split the network into parts. A new pin changes one part, and the rest come from the cache."""
    groups = nx.utils.UnionFind()
    for tail, head, _ in edges:
        if tail != LOW and head != HIGH:
            groups.union(tail, head)
    parts: dict[Variable, set[Edge]] = {}
    for edge in edges:
        parts.setdefault(groups[edge[1] if edge[0] == LOW else edge[0]], set()).add(edge)
    return [frozenset(part) for part in parts.values()]


@lru_cache(maxsize=4096)
def _low_side(edges: frozenset[Edge]) -> frozenset[Variable]:
    network = nx.DiGraph()
    network.add_nodes_from((LOW, HIGH))
    uncuttable = [(tail, head) for tail, head, capacity in edges if capacity is None]
    network.add_edges_from(uncuttable)
    network.add_weighted_edges_from([edge for edge in edges if not network.has_edge(*edge[:2])], "capacity")
    residual = boykov_kolmogorov(network, LOW, HIGH)
    unsaturated = nx.subgraph_view(
        residual,
        filter_edge=lambda tail, head: residual[tail][head]["flow"] < residual[tail][head]["capacity"],
    )
    return frozenset(nx.descendants(unsaturated, LOW))
