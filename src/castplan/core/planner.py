"""Turns a graph, a policy, a profile and pins into a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from networkx.utils import UnionFind

from castplan.base.errors import CastplanError
from castplan.core.costs import Costs
from castplan.core.edits import edits, may_be_stored_low, reads_for
from castplan.core.exact import exact_ops
from castplan.core.graph import Graph, Operand, Origin, Profile
from castplan.core.holds import find_holds
from castplan.core.placement import HIGH, LOW, Problem, Variable, place
from castplan.core.plan import Decision, Fingerprints, Plan
from castplan.core.policy import Policy
from castplan.core.precisions import (
    BYTE_CACHE,
    DEFAULT,
    EXACT,
    FP32,
    FULL,
    LOW_FORMATS,
    UNIFORM,
    LowFormat,
    Scheme,
)
from castplan.core.ranges import Reason, misfit
from castplan.core.rules import Kind
from castplan.core.scaling import RESCALED, Scaling, factors_of, find_scalings
from castplan.core.selectors import Selection, contradiction, select

_CHEAPER = "running it low would cost more in casts than it saves"
# The rules under which the user or the model's author asked for FP32. Such an op keeps the very kernel that it had.
_ASKED_FOR = ("keep_fp32", "author")


@dataclass(frozen=True)
class Planner:
    """Everything that stays the same during a search. `policy.dtype` is no longer "auto"."""

    graph: Graph
    profile: Profile
    policy: Policy
    fingerprints: Fingerprints
    costs: Costs
    low_kernels: Mapping[int, str] = field(default_factory=dict)  # The kernel of each op if it is low.
    waived: frozenset[Kind] = frozenset()  # The kinds of op that may be low although their rule is FP32.

    def plan(
        self,
        pins: Mapping[int, Reason] | None = None,
        fallbacks: Mapping[int, Scheme] | None = None,
        required: frozenset[int] = frozenset(),
    ) -> Plan:
        """An op that is pinned, held or not worth lowering takes its fallback. `required` ops are worth it anyway."""
        held, fallbacks = self._tied({**(pins or {}), **self._holds}), fallbacks or {}
        variables = self._variables(held, required)
        low = {LOW, *place(self._problem(variables, fallbacks))}

        decisions = []
        for index, op in enumerate(self.graph.ops):
            if (scheme := fallbacks.get(index, EXACT)).precision.integers:
                rule, text = (pins or {}).get(index, ("", ""))
                decisions.append(
                    Decision(op.key, FP32, scheme.kernel, rule, text, op.source, scheme=scheme.precision.name)
                )
            elif variables[index] not in low:
                reason, (precision, kernel) = held.get(index) or self._why_not_low(index), fallbacks.get(index, EXACT)
                kernel = DEFAULT if reason.rule in _ASKED_FOR else kernel
                decisions.append(Decision(op.key, precision.arithmetic, kernel, reason.rule, reason.text, op.source))
            elif index in self._scalings:
                scales, why = self._scalings[index]
                decisions.append(Decision(op.key, self.policy.dtype, DEFAULT, RESCALED, why, op.source, scales))
            else:
                kernel = self.low_kernels.get(index, DEFAULT)
                decisions.append(Decision(op.key, self.policy.dtype, kernel, source=op.source))
        return assemble(self.graph, self.policy, self.fingerprints, decisions)

    def may_round_weights(self, op: int, low: LowFormat) -> bool:
        """Whether the op's weights alone may be low. The ranges of its activations do not matter then."""
        hold, weights = self._holds.get(op), self.graph.weights_of(self.graph.ops[op])
        fits = not any(
            misfit(self.profile.peaks.get(weight.value, 0), low, weight.role, headroom=1) for weight in weights
        )
        has_weights = any(weight.role.is_data for weight in weights)
        return has_weights and fits and op not in self._exact and not (hold and hold.rule in _ASKED_FOR)

    def may_switch_to(self, op: int) -> bool:
        """True if this op alone can take the policy's dtype, whatever the ops around it have."""
        is_alone = not self.graph.ops[op].writes and op not in self._scalings and op not in self.forced
        return is_alone and op not in self._holds

    @cached_property
    def selection(self) -> Selection:
        return select(self.graph, self.policy)

    @cached_property
    def _holds(self) -> dict[int, Reason]:
        low = LOW_FORMATS[self.policy.dtype]
        return find_holds(self.graph, self.profile, low, self.selection, self._scalings, self.waived)

    @cached_property
    def _exact(self) -> dict[int, Reason]:
        return exact_ops(self.graph, self.profile)

    @cached_property
    def _scalings(self) -> dict[int, Scaling]:
        found = find_scalings(self.graph, self.profile, LOW_FORMATS[self.policy.dtype])
        return {op: scaling for op, scaling in found.items() if op not in self.selection.forced}

    @cached_property
    def _read_in_fp32(self) -> set[tuple[int, Operand]]:
        """The operands that must arrive in FP32 although the op that reads them is low."""
        found = set()
        for index, op in enumerate(self.graph.ops):
            scales = self._scalings[index].scales if index in self._scalings else (1.0, 1.0)
            reads = reads_for(tuple(operand.role for operand in op.operands), UNIFORM[self.policy.dtype], scales)
            found |= {
                (index, operand) for operand, read in zip(op.operands, reads, strict=True) if read.source_dtype == FP32
            }
        return found

    @cached_property
    def ties(self) -> list[list[int]]:
        """Ops that write to the same memory. A cast between them would make a copy and lose the write.

        The ops of the cache are tied too, since it has one dtype.
        """
        groups = UnionFind()
        for writers in (*self.graph.writers.values(), *filter(None, [self.graph.cache_ops])):
            groups.union(*writers)
        return [sorted(group) for group in groups.to_sets()]

    @cached_property
    def forced(self) -> frozenset[int]:
        """The ops that `force_low` keeps low, with those that are tied to them."""
        named = self.selection.forced.keys()
        return frozenset(named).union(*(group for group in self.ties if named & set(group)))

    def _tied(self, held: dict[int, Reason]) -> dict[int, Reason]:
        for group in self.ties:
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
                shared = "cache" if op in self.graph.cache_ops else "tensor"
                held.setdefault(op, Reason("shared", f"writes to the same {shared} as {name}, which is FP32"))
        return held

    def _variables(self, held: Mapping[int, Reason], asked: frozenset[int]) -> list[Variable]:
        leader = {op: group[0] for group in self.ties for op in group}
        required = {leader.get(op, op) for op in self.forced | self.costs.required | asked}
        leaders = (leader.get(op, op) for op in range(len(self.graph.ops)))
        return [HIGH if op in held else LOW if op in required else op for op in leaders]

    def _problem(self, variables: list[Variable], fallbacks: Mapping[int, Scheme]) -> Problem:
        graph, keeps_io = self.graph, self.policy.io == "keep"
        savings: dict[Variable, int] = {}
        for op, variable in enumerate(variables):
            if variable not in (LOW, HIGH):
                savings[variable] = savings.get(variable, 0) + self.costs.savings.get(op, 0)

        casts, requires = [], []
        cached = {value: variables[graph.cache_ops[0]] for pair in graph.cache for value in pair}
        for root, aliases in graph.aliases.items():
            readers: dict[int, set[Variable]] = {alias: set() for alias in aliases}
            for op, operand in graph.reads_of(root):
                # Where an op falls back to low weights, they need no cast whether it is low or not.
                if graph.origin(root) is not Origin.WEIGHT or fallbacks.get(op, EXACT).precision is FULL:
                    readers[operand.value].add(HIGH if (op, operand) in self._read_in_fp32 else variables[op])

            makers = [HIGH if op in self._scalings else variables[op] for op in graph.makers(root)]
            home: Variable = makers[-1] if makers else HIGH
            readers[root].update(makers)  # A tensor that is written in place is cast once, when it is made.
            if root in cached:
                home = cached[root]
            elif may_be_stored_low(graph, root, self.policy.io):
                home = ("stored", root)
                savings[home] = self.costs.stored[root]
                requires += [(home, reader) for reader in set().union(*readers.values())]
            for alias, members in readers.items():
                outside = [HIGH] if keeps_io and alias in graph.outputs and alias not in cached else []
                casts.append((frozenset([home, *members, *outside]), self.costs.casts[alias]))
        return Problem(savings, casts, requires)

    def _why_not_low(self, op: int) -> Reason:
        verdict = self.costs.verdicts.get(op)
        return Reason("timing", verdict) if verdict else Reason("placement", _CHEAPER)


def assemble(graph: Graph, policy: Policy, fingerprints: Fingerprints, decisions: Sequence[Decision]) -> Plan:
    cache = decisions[graph.cache_ops[0]].dtype if graph.cache else None
    reads = (
        (graph.values[graph.values[weight.value].root].name for weight in graph.weights_of(op)) for op in graph.ops
    )
    ops = (replace(op, reads=tuple(dict.fromkeys(names))) for op, names in zip(decisions, reads, strict=True))
    plan = Plan(policy, fingerprints, tuple(ops), {}, cache)
    meaning = edits(graph, plan)
    dtypes = {**meaning.homes, **{root: read.dtype for root, read in meaning.scaled_weights.items()}}
    weights = {graph.values[root].name: dtype for root, dtype in dtypes.items() if graph.origin(root) is Origin.WEIGHT}
    for op, decision in zip(graph.ops, decisions, strict=True):
        if decision.scheme:
            weights |= {graph.values[root].name: decision.scheme for root in graph.matrices_of(op)}
    return replace(plan, weights=weights)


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
    for index in graph.cache_ops:  # The plan's own line for the cache decides.
        if plan.cache not in (None, BYTE_CACHE, decisions[index].dtype):
            decisions[index] = Decision(graph.ops[index].key, str(plan.cache), source=graph.ops[index].source)
    for op, decision in zip(graph.ops, decisions, strict=True):
        if decision.rescaled and not factors_of(op):
            raise CastplanError(f"The plan gives scales to {op}, which is not a matmul or convolution. Remove them.")
    for index, selector in select(graph, plan.policy).kept.items():
        if selector in plan.policy.keep_fp32 and decisions[index].lowered:
            raise contradiction(selector, graph.ops[index])
    for root, writers in graph.writers.items():
        outlives_call = [FP32] if graph.values[root].origin is not Origin.COMPUTED else []
        if len({*(decisions[op].dtype for op in writers), *outlives_call}) > 1:
            names = ", ".join(str(graph.ops[op]) for op in writers)
            raise CastplanError(
                f"The plan gives one tensor two dtypes. Set the ops that write to it to float32: {names}."
            )
    adopted = assemble(graph, plan.policy, fingerprints, decisions)
    return replace(adopted, cache=BYTE_CACHE) if plan.cache == BYTE_CACHE else adopted
