"""What a cast costs and what a low op saves: in bytes for `generic`, and otherwise in measured time."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from castplan.core.graph import Graph, Origin, Profile
from castplan.core.rules import Kind

_BYTES_CAST = 6  # A cast reads one width and writes the other.
_BYTES_SAVED = 2


@dataclass(frozen=True)
class Costs:
    casts: Mapping[int, int]  # The cost of casting each value.
    savings: Mapping[int, int]  # What each op saves if it is low.
    stored: Mapping[int, int]  # What each root saves if it is stored low.
    required: frozenset[int] = frozenset()  # The ops that are low whatever that costs, unless they are held.
    verdicts: Mapping[int, str] = field(default_factory=dict)  # Why each op is not low, if its cost decides that.


def byte_costs(graph: Graph, profile: Profile) -> Costs:
    def size(value: int) -> int:
        return max(profile.elements.get(value, 0), 1)

    casts = {value: _BYTES_CAST * size(value) for value in range(len(graph.values))}
    savings = {
        index: _BYTES_SAVED * sum(map(size, [*(operand.value for operand in op.operands), *op.results]))
        for index, op in enumerate(graph.ops)
    }
    return Costs(
        casts,
        savings | _lookup_savings(graph, casts) | _norm_savings(graph, casts),
        stored={root: _BYTES_SAVED * size(root) for root in graph.aliases},
        required=frozenset(i for i, op in enumerate(graph.ops) if op.rule.is_heavy) | frozenset(graph.cache_ops),
    )


def costs_of_no_gain(graph: Graph) -> Costs:
    """Costs under which nothing is low unless it is forced to be."""
    verdicts = dict.fromkeys(range(len(graph.ops)), "low arithmetic would not make it faster on this device")
    casts = dict.fromkeys(range(len(graph.values)), 1)
    return Costs(casts, {}, dict.fromkeys(graph.aliases, 0), verdicts=verdicts)


def costs_of_lookups_alone(graph: Graph, profile: Profile, low_cache: bool) -> Costs:
    """Costs under which tables are low, the cache may be, and all arithmetic is FP32."""
    costs = byte_costs(graph, profile)
    never = dict.fromkeys(range(len(graph.ops)), -sum(costs.casts.values()) - sum(costs.stored.values()))
    savings = never | _lookup_savings(graph, costs.casts)
    required = frozenset(graph.cache_ops if low_cache else ())
    return Costs(costs.casts, savings, costs.stored, required, verdicts=costs_of_no_gain(graph).verdicts)


def time_costs(
    graph: Graph, casts: Mapping[int, int], savings: Mapping[int, int], verdicts: Mapping[int, str]
) -> Costs:
    """Only the heavy ops were timed; light ones go wherever they need the fewest casts."""
    stored = dict.fromkeys(graph.aliases, 1)
    # A batch norm takes about as long as a cast, and folds away if it has its convolution's dtype.
    folds = {i: casts[op.results[0]] for i, op in enumerate(graph.ops) if op.rule is Kind.BATCH_NORM and op.results}
    light = folds | _lookup_savings(graph, casts) | _norm_savings(graph, casts)
    return Costs(casts, {**savings, **light}, stored, verdicts=verdicts)


def _norm_savings(graph: Graph, casts: Mapping[int, int]) -> dict[int, int]:
    """A norm magnifies the rounding of its input, so it is low only where that saves a cast on both sides."""
    return {i: -casts[op.results[0]] for i, op in enumerate(graph.ops) if op.rule is Kind.FUSED_NORM and op.results}


def _lookup_savings(graph: Graph, casts: Mapping[int, int]) -> dict[int, int]:
    """A low table is worth a cast after the lookup, however small the table is."""
    return {
        index: sum(casts[value] for value in op.results) + 1
        for index, op in enumerate(graph.ops)
        if op.rule is Kind.LOOKUP and graph.origin(op.operands[0].value) is Origin.WEIGHT
    }
