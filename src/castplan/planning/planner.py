"""Turns a graph, a policy, a profile and pins into a plan."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

from networkx.utils import UnionFind

from castplan.base.errors import CastplanError
from castplan.planning.costs import Costs
from castplan.planning.formats import FLOAT16, FP32, LOW_FORMATS
from castplan.planning.graph import Graph, Origin, Profile
from castplan.planning.holds import find_holds
from castplan.planning.placement import HIGH, LOW, Problem, Variable, place
from castplan.planning.plan import DEFAULT, PACKED, Decision, Fingerprints, Plan
from castplan.planning.policy import Policy
from castplan.planning.ranges import Reason, misfit
from castplan.planning.rules import role_of
from castplan.planning.scaling import RESCALED, Scaling, factors_of, find_scalings, folded_weights
from castplan.planning.selectors import Selection, select
from castplan.planning.storage import is_read_in_fp32, may_be_stored_low, reads_of, root_dtypes

_CHEAPER = "running it low would cost more in casts than it saves"


@dataclass(frozen=True)
class Planner:
    """Everything that stays the same during a search. `policy.dtype` is no longer "auto"."""

    graph: Graph
    profile: Profile
    policy: Policy
    fingerprints: Fingerprints
    costs: Costs

    def plan(self, pins: Mapping[int, Reason], packed: Set[int] = frozenset()) -> Plan:
        """`pins` are held in FP32. Ops in `packed` that end up FP32 take packed float16 weights."""
        held = self._tied({**pins, **self._holds})
        variables = self._variables(held)
        low = {LOW, *place(self._problem(variables, packed))}

        decisions = []
        for index, op in enumerate(self.graph.ops):
            if variables[index] in low and index in self._scalings:
                scales, why = self._scalings[index]
                decisions.append(Decision(op.key, self.policy.dtype, DEFAULT, RESCALED, why, op.source, scales))
            elif variables[index] in low:
                decisions.append(Decision(op.key, self.policy.dtype, source=op.source))
            else:
                reason = held.get(index) or self._why_not_low(index)
                kernel = PACKED if index in packed else DEFAULT
                decisions.append(Decision(op.key, FP32, kernel, reason.rule, reason.text, op.source))
        return assemble(self.graph, self.policy, self.fingerprints, decisions)

    def may_pack(self, op: int) -> bool:
        """Packing rounds only the weights, so the activations' ranges do not matter."""
        hold = self._holds.get(op)
        return not (hold and hold.rule in ("keep_fp32", "author")) and not any(
            misfit(self.profile.peaks[operand.value], FLOAT16, role_of(self.graph.ops[op], operand), headroom=1)
            for operand in self.graph.ops[op].operands
            if self.graph.origin(operand.value) is Origin.WEIGHT
        )

    def may_switch_to(self, op: int) -> bool:
        """True if this op alone can take the policy's dtype, whatever the ops around it have."""
        is_alone = not self.graph.ops[op].writes and op not in self._scalings and op not in self.forced
        return is_alone and op not in self._holds

    @cached_property
    def selection(self) -> Selection:
        return select(self.graph, self.policy)

    @cached_property
    def _holds(self) -> dict[int, Reason]:
        return find_holds(self.graph, self.profile, LOW_FORMATS[self.policy.dtype], self.selection, self._scalings)

    @cached_property
    def _scalings(self) -> dict[int, Scaling]:
        found = find_scalings(self.graph, self.profile, LOW_FORMATS[self.policy.dtype])
        return {op: scaling for op, scaling in found.items() if op not in self.selection.forced}

    @cached_property
    def _ties(self) -> list[list[int]]:
        """Ops that write to the same memory. A cast between them would make a copy and lose the write."""
        groups = UnionFind()
        for writers in self.graph.writers.values():
            groups.union(*writers)
        return [sorted(group) for group in groups.to_sets()]

    @cached_property
    def forced(self) -> frozenset[int]:
        """The ops that `force_low` keeps low, with those that are tied to them."""
        named = self.selection.forced.keys()
        return frozenset(named).union(*(group for group in self._ties if named & set(group)))

    def _tied(self, held: dict[int, Reason]) -> dict[int, Reason]:
        for group in self._ties:
            cause = next((op for op in group if op in held), None)
            if cause is None:
                continue
            for op in group:
                if op in self.selection.forced:
                    raise CastplanError(
                        f'force_low "{self.selection.forced[op]}" selects {self.graph.ops[op]}, which writes '
                        f"to a tensor that must stay FP32 ({held[cause].text}). Narrow the selector."
                    )
                name = self.graph.ops[cause].key
                held.setdefault(op, Reason("shared", f"writes to the same tensor as {name}, which is FP32"))
        return held

    def _variables(self, held: Mapping[int, Reason]) -> list[Variable]:
        leader = {op: group[0] for group in self._ties for op in group}
        required = {leader.get(op, op) for op in self.forced | self.costs.required}
        leaders = (leader.get(op, op) for op in range(len(self.graph.ops)))
        return [HIGH if op in held else LOW if op in required else op for op in leaders]

    def _problem(self, variables: list[Variable], packed: Set[int]) -> Problem:
        graph, keeps_io = self.graph, self.policy.io == "keep"
        savings: dict[Variable, int] = {}
        for op, variable in enumerate(variables):
            if variable not in (LOW, HIGH):
                savings[variable] = savings.get(variable, 0) + self.costs.savings.get(op, 0)

        casts, requires = [], []
        for root, aliases in graph.aliases.items():
            skipped = packed if graph.values[root].origin is Origin.WEIGHT else ()
            readers: dict[int, set[Variable]] = {alias: set() for alias in aliases}
            for op, operand in reads_of(graph, root):
                if op not in skipped:
                    scales = self._scalings[op].scales if op in self._scalings else (1, 1)
                    is_high = is_read_in_fp32(graph.ops[op], operand, scales)
                    readers[operand.value].add(HIGH if is_high else variables[op])

            makers = [HIGH if op in self._scalings else variables[op] for op in graph.makers(root)]
            home: Variable = makers[-1] if makers else HIGH
            readers[root].update(makers)  # a tensor that is written in place is cast once, when it is made
            if may_be_stored_low(graph, root, self.policy.io):
                home = ("stored", root)
                savings[home] = self.costs.stored[root]
                requires += [(home, reader) for reader in set().union(*readers.values())]
            for alias, members in readers.items():
                outside = [HIGH] if keeps_io and alias in graph.outputs else []
                casts.append((frozenset([home, *members, *outside]), self.costs.casts[alias]))
        return Problem(savings, casts, requires)

    def _why_not_low(self, op: int) -> Reason:
        verdict = self.costs.verdicts.get(op)
        return Reason("timing", verdict) if verdict else Reason("placement", _CHEAPER)


def assemble(graph: Graph, policy: Policy, fingerprints: Fingerprints, decisions: Sequence[Decision]) -> Plan:
    dtypes = root_dtypes(graph, decisions, policy.io)
    for op, decision in zip(graph.ops, decisions, strict=True):
        dtypes |= dict.fromkeys(folded_weights(graph, op, decision) if decision.rescaled else (), decision.dtype)
    weights = {
        graph.values[root].name: dtype for root, dtype in dtypes.items() if graph.values[root].origin is Origin.WEIGHT
    }
    return Plan(policy, fingerprints, tuple(decisions), weights)


def adopt(plan: Plan, graph: Graph, fingerprints: Fingerprints) -> Plan:
    """Fit a saved plan, which may have been edited by hand, to the graph at hand."""
    again = "Convert without the plan to make a new one."
    if plan.fingerprints.model != fingerprints.model:
        raise CastplanError(f"The plan was made for another model: its weights' names or shapes differ. {again}")
    by_key = {decision.key: decision for decision in plan.ops}
    for op in graph.ops:
        if op.key not in by_key:
            raise CastplanError(f"The plan was made for another graph: it does not cover {op}. {again}")
    if plan.fingerprints.graph != fingerprints.graph or len(plan.ops) != len(graph.ops):
        raise CastplanError(
            "The plan was made for another graph: the model's code, the arguments it is given or the "
            f"version of a library differs. {again}"
        )

    decisions = [by_key[op.key] for op in graph.ops]
    for op, decision in zip(graph.ops, decisions, strict=True):
        if decision.rescaled and not factors_of(op):
            raise CastplanError(f"The plan gives scales to {op}, which is not a matmul or convolution. Remove them.")
    for root, writers in graph.writers.items():
        outlives_call = [FP32] if graph.values[root].origin is not Origin.COMPUTED else []
        if len({*(decisions[op].dtype for op in writers), *outlives_call}) > 1:
            names = ", ".join(str(graph.ops[op]) for op in writers)
            raise CastplanError(
                f"The plan gives one tensor two dtypes. Set the ops that write to it to float32: {names}."
            )
    return assemble(graph, plan.policy, fingerprints, decisions)
