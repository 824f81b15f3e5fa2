"""Turns what a backend offers into the sites of a search, and a choice back into a plan."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from networkx.utils import UnionFind

from castplan.core.graph import Graph, Operand, Origin
from castplan.core.plan import Plan
from castplan.core.planner import Planner
from castplan.core.precisions import EXACT, FLOAT16, FP32, FULL, LOW_FORMATS, UNIFORM, Precision, Scheme
from castplan.core.ranges import Reason
from castplan.core.rules import Kind, Role
from castplan.search.integers import NEAR_TIE, Influence, IntegerSite
from castplan.search.solving import Choice, Option

MEASURED = "measured"
# Times that differ by less than this are a tie, which goes to the smaller weights and then to the more digits.
_FOR_FP32_WEIGHTS, _FOR_EACH_LOSS_OF_DIGITS = 1.07, 1.03
_FOR_INTEGERS = 1 / NEAR_TIE
_FOR_A_TABLE = 0.07  # A table's size costs no time, so in a timed search it weighs as much as a tie.
_UNEXPLAINED = Reason(MEASURED, "its rounding takes too much of the tolerance")
_NO_REASON = Reason("", "")
_BESIDE = Reason(MEASURED, "would round what a neighbour that is kept more exact takes or gives")


@dataclass(frozen=True, eq=False)
class Family:
    """The plans that have one low dtype for their light ops."""

    name: str
    planner: Planner
    costs: Mapping[int, Mapping[Scheme, float]]  # For each heavy op, what each of its schemes costs in one call.
    byte_cost: float  # What it costs to move a byte, in the same unit.
    integers: Sequence[IntegerSite] = ()
    is_for_size_alone: bool = False  # Whether it is known to be no faster, and so is tried only under a size limit.


class Rounding(NamedTuple):
    value: int
    format: str


class Sensitivity(NamedTuple):
    roundings: Mapping[Rounding, float]  # Each one's share of the squared error.
    influences: Mapping[int, Influence]  # For the layers that may have integers.


class Sites:
    def __init__(self, family: Family) -> None:
        self.family, self.planner, self.graph = family, family.planner, family.planner.graph
        self._main = UNIFORM[self.planner.policy.dtype]
        self._low = frozenset[int]()
        cheapest = {op: self._fallback(op, FULL, may_round=True) for op in family.costs}
        boldest = self.planner.plan({}, cheapest)
        self._low = frozenset(op for op, decision in enumerate(boldest.ops) if decision.precision is self._main)
        self._integers = {op: site for site in family.integers for op in site.group.names}
        self.ops = self._groups((self._low | family.costs.keys() | self._integers.keys()) - self.planner.forced)
        self.schemes = [self._schemes_of(ops) for ops in self.ops]  # For each site and option, each op's scheme.

    def options(self, sensitivity: Sensitivity | None) -> list[list[Option]]:
        """With no `sensitivity`, each option has a guess that goes by how much it rounds."""

        def error(schemes: Mapping[int, Scheme]) -> float:
            if found := self._in_integers(schemes):
                return found[0].error(found[1].precision, sensitivity and sensitivity.influences)
            roundings = self._roundings(schemes)
            if sensitivity is None:
                return sum(LOW_FORMATS[rounding.format].exact_up_to ** -2 for rounding in roundings)
            return sum(sensitivity.roundings.get(rounding, 0.0) for rounding in roundings)

        return [
            [Option(_name_of(schemes), error(schemes), self._cost(schemes), self._size(schemes)) for schemes in site]
            for site in self.schemes
        ]

    def plan(self, choice: Choice, reasons: Mapping[int, Reason], broken: Mapping[int, Reason]) -> Plan:
        """`reasons` says, by site, why it does not have a cheaper option. `broken` are ops with no working kernel."""
        chosen = self._chosen(choice)
        pins = {
            op: reasons.get(site, _UNEXPLAINED)
            for site, ops in enumerate(self.ops)
            for op in ops
            if chosen[op].precision is not self._main and (op in self._low or site in reasons)
        }
        switched = {op for op in chosen if chosen[op].precision.arithmetic not in (FP32, self._main.name)}
        is_explained = (op for op in chosen if op in switched or (op in pins and chosen[op].precision.integers))
        pins |= {op: _NO_REASON for op in is_explained if pins.get(op, _UNEXPLAINED) is _UNEXPLAINED}
        heavy = {op: reason for op, reason in pins.items() if op in self.family.costs}
        fallbacks = self._fallbacks(chosen)
        # Many light ops follow a pinned neighbour anyway, and they keep that as their reason.
        first = self.planner.plan({**heavy, **broken}, fallbacks)
        light = dict.fromkeys(self._neighbours(self._low & heavy.keys() - switched), _BESIDE) | pins
        light = {op: reason for op, reason in light.items() if first.ops[op].precision is self._main}
        return self.planner.plan({**light, **heavy, **broken}, fallbacks) if light else first

    def plan_of_parts(self, choice: Choice, broken: Mapping[int, Reason]) -> Plan:
        """Each op has just its scheme, even where the casts around it would not be worth it."""
        chosen = self._chosen(choice)
        low = frozenset(op for op, scheme in chosen.items() if scheme.precision is self._main)
        pins = dict.fromkeys(self._low - low - self.planner.forced, _UNEXPLAINED)
        return self.planner.plan({**pins, **broken}, self._fallbacks(chosen), required=low)

    def seconds(self, choice: Choice) -> float:
        """What the heavy ops take, for a family whose costs are times."""

        def seconds(schemes: Mapping[int, Scheme]) -> float:
            if found := self._in_integers(schemes):
                return found[0].costs[found[1]]
            return sum(self.family.costs[op][scheme] for op, scheme in schemes.items() if op in self.family.costs)

        return sum(seconds(self.schemes[site][number]) for site, number in enumerate(choice))

    def _in_integers(self, schemes: Mapping[int, Scheme]) -> tuple[IntegerSite, Scheme] | None:
        """For an option that has integers: its site, and its scheme as the site's costs name it."""
        op = next(iter(schemes))
        if not schemes[op].precision.integers:
            return None
        site = self._integers[op]
        return site, schemes[next(iter(site.group.layers), op)]

    def _chosen(self, choice: Choice) -> dict[int, Scheme]:
        return {op: scheme for site, number in enumerate(choice) for op, scheme in self.schemes[site][number].items()}

    def _fallbacks(self, chosen: Mapping[int, Scheme]) -> dict[int, Scheme]:
        """What each heavy op takes if it is not low, by its choice or because its casts would cost too much."""
        return {
            op: self._fallback(op, FULL, may_round=True) if scheme.precision is self._main else scheme
            for op, scheme in chosen.items()
            if op in self.family.costs or scheme.precision.integers
        }

    def _fallback(self, op: int, precision: Precision, may_round: bool = False) -> Scheme:
        """The op's scheme of that precision, or else of the next that it has. `may_round` also allows low weights."""
        costs = self.family.costs[op]
        if may_round:
            offered = [scheme for scheme in costs if scheme.precision.arithmetic == FP32]
            return min(offered, key=lambda scheme: self._biased(op, scheme))
        offered = [scheme for scheme in costs if scheme.precision is not self._main or op in self._low]
        return next(scheme for wanted in precision.with_fallbacks for scheme in offered if scheme.precision is wanted)

    def _groups(self, ops: Collection[int]) -> list[list[int]]:
        """Ops must take one option if they share a weight, or write to the same memory."""
        groups = UnionFind(ops)
        for op in ops:
            if op in self.family.costs or self.graph.ops[op].rule is Kind.LOOKUP:
                weights = (operand for operand in self.graph.weights_of(self.graph.ops[op]) if operand.role.is_data)
                groups.union(op, *(("weight", self.graph.values[operand.value].root) for operand in weights))
        for tied in (*self.planner.ties, *(site.group.names for site in self.family.integers)):
            groups.union(*(op for op in tied if op in ops))
        return sorted(sorted(op for op in group if op in ops) for group in groups.to_sets())

    def _schemes_of(self, ops: Sequence[int]) -> list[dict[int, Scheme]]:
        def scheme_for(op: int, precision: Precision) -> Scheme:
            if op in self.family.costs:
                return self._fallback(op, precision)
            wanted = precision.weights if self.graph.ops[op].rule is Kind.LOOKUP else precision.arithmetic
            return Scheme(self._main) if wanted == self._main.name else EXACT

        offered = (scheme.precision for op in ops for scheme in self.family.costs.get(op, ()))
        options: list[dict[int, Scheme]] = []
        for precision in dict.fromkeys((FULL, *offered, self._main)):
            if (schemes := {op: scheme_for(op, precision) for op in ops}) not in options:
                options.append(schemes)
        site = self._integers.get(ops[0])
        for scheme in site.costs if site and site.group.names.keys() == set(ops) else ():
            options.append({op: scheme if site and op in site.group.layers else Scheme(scheme.precision) for op in ops})
        return options

    def _cost(self, schemes: Mapping[int, Scheme]) -> float:
        def cost(op: int, scheme: Scheme) -> float:
            if op in self.family.costs:
                return self._biased(op, scheme)
            if scheme is not EXACT:
                return 0.0
            node, profile = self.graph.ops[op], self.planner.profile
            made = sum(profile.elements.get(value, 0) for value in node.results) / profile.runs
            stored = sum(profile.weights.get(root, 0) for root in self._weights_of([op]))
            return 2 * (self.family.byte_cost * (made + 1) + for_a_stored_byte * stored)

        is_timed = self.planner.policy.goal.is_timed
        for_a_stored_byte = _FOR_A_TABLE * self.family.byte_cost if is_timed else 1
        if found := self._in_integers(schemes):
            site, scheme = found
            if site.group.layers:
                return site.costs[scheme] * (_FOR_INTEGERS if is_timed else 1)
            return for_a_stored_byte * (site.group.bytes_as(scheme.precision) - 2 * site.group.elements)
        return sum(cost(op, scheme) for op, scheme in schemes.items())

    def _biased(self, op: int, scheme: Scheme) -> float:
        costs = self.family.costs[op]
        if not self.planner.policy.goal.is_timed:
            return costs[scheme]
        own = with_ties_settled(self.graph, op, scheme, costs[scheme])
        if scheme.precision is not self._main or op not in self._low:
            return own
        # The cut has found it worth lowering, if only to spare its neighbours their casts.
        return min(own, self._biased(op, self._fallback(op, FULL, may_round=True)) / _FOR_EACH_LOSS_OF_DIGITS)

    def _size(self, schemes: Mapping[int, Scheme]) -> int:
        """A weight is stored low only if all its readers take it in one format."""

        def size(root: int) -> int:
            if found and self.graph.values[root].name in found[0].group.shapes:
                return 0
            formats = {_stored_as(read, schemes.get(op, EXACT).precision) for op, read in self.graph.reads_of(root)}
            return self.planner.profile.weights.get(root, 0) * (2 if len(formats) == 1 and FP32 not in formats else 4)

        found = self._in_integers(schemes)
        return sum(map(size, self._weights_of(schemes))) + (found[0].group.bytes_as(found[1].precision) if found else 0)

    def _weights_of(self, ops: Collection[int]) -> set[int]:
        return {
            self.graph.values[operand.value].root for op in ops for operand in self.graph.weights_of(self.graph.ops[op])
        }

    def _roundings(self, schemes: Mapping[int, Scheme]) -> set[Rounding]:
        """A light op answers for a value only where no heavy neighbour does, whose pin would hold it too."""
        graph, found = self.graph, set[Rounding]()
        for op, scheme in schemes.items():
            node, precision, is_heavy = graph.ops[op], scheme.precision, op in self.family.costs
            for operand in node.operands:
                if graph.origin(operand.value) is Origin.WEIGHT:
                    found.add(Rounding(graph.values[operand.value].root, _stored_as(operand, precision)))
                elif is_heavy or self._low.isdisjoint(graph.makers(operand.value)):
                    found.add(Rounding(graph.values[operand.value].root, precision.arithmetic))
            for value in node.results if node.rule not in (Kind.MOVEMENT, Kind.LOOKUP) else ():
                readers = (reader for reader, _ in graph.reads_of(graph.values[value].root))
                if is_heavy or not any(reader in self._low and reader in self.family.costs for reader in readers):
                    found.add(Rounding(value, precision.result))
        return {rounding for rounding in found if rounding.format != FP32}

    def _neighbours(self, ops: Collection[int]) -> set[int]:
        """The light ops that make what these read, or read what these make."""
        graph, found = self.graph, set[int]()
        for node in map(graph.ops.__getitem__, ops):
            found.update(maker for operand in node.operands for maker in graph.makers(operand.value))
            found.update(reader for value in node.results for reader, _ in graph.reads_of(graph.values[value].root))
        spared = self.family.costs.keys() | self.planner.forced | set(graph.cache_ops)
        return {op for op in found & self._low - spared if graph.ops[op].rule is not Kind.LOOKUP}


def _stored_as(weight: Operand, precision: Precision) -> str:
    return precision.weights if weight.role.is_data else FP32 if weight.role is Role.STATISTIC else precision.arithmetic


def with_ties_settled(graph: Graph, op: int, scheme: Scheme, seconds: float) -> float:
    precision = scheme.precision
    if precision.arithmetic != FP32:
        return seconds * _FOR_EACH_LOSS_OF_DIGITS ** (1 if precision.arithmetic == FLOAT16.name else 2)
    return seconds * (_FOR_FP32_WEIGHTS if precision.weights == FP32 and graph.weights_of(graph.ops[op]) else 1)


def _name_of(schemes: Mapping[int, Scheme]) -> str:
    precisions = [scheme.precision for scheme in schemes.values()]
    return next((precision for precision in reversed(precisions) if precision is not FULL), FULL).name
