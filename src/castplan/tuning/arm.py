"""Plans for a named ARM CPU, which is not here to be timed: its rounding is emulated, and its cycles are estimated."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from castplan.base.errors import CastplanError
from castplan.metrics.outputs import Comparison, compare
from castplan.planning.arm_cpus import BY_NAME, Core
from castplan.planning.costs import byte_costs, costs_of_no_gain
from castplan.planning.edits import edits
from castplan.planning.graph import Graph, Origin, Profile
from castplan.planning.halving import fewest_pins
from castplan.planning.plan import Decision, Plan
from castplan.planning.planner import Planner, assemble
from castplan.planning.policy import Policy
from castplan.planning.precisions import BFLOAT16, FLOAT16, FP32, WIDENED
from castplan.torchlib.half_sums import HalfSums
from castplan.torchlib.samples import Batch
from castplan.tuning.judge import Judge, Verdict
from castplan.tuning.objectives import Case
from castplan.tuning.search import AIM, Bench, Tuned, tune, verify

_LIBRARY_BATCHES = 4
_BFLOAT16_AIM, _BFLOAT16_TRIALS = 0.5, 32
_SLOW_EMULATION_EFFORT = 1 / 30
# The products that one pipe completes in a cycle, less what each loop spends on moving its sums and operands.
_PRODUCTS = {FP32: 4.0, FLOAT16.name: 7.0, BFLOAT16.name: 12.0}
_CYCLES_FOR_AN_ELEMENT = 0.5  # For each number that an op makes, whatever its precision.


def judge_for(policy: Policy, bench: Bench) -> Judge:
    return _AsLibrary(bench) if policy.target == "tvm" else _AsOnnxRuntime(bench)


def tune_for_arm(policy: Policy, bench: Bench) -> Tuned:
    bench, core = replace(bench, judge=judge_for(policy, bench)), BY_NAME[str(policy.cpu)]
    program, profile, is_tvm = bench.judge.observed.program, bench.judge.observed.profile, policy.target == "tvm"
    if policy.dtype == BFLOAT16.name and not (is_tvm and core.has_bfmmla):
        raise CastplanError(f"{policy.goal.runtime} has no bfloat16 arithmetic on {policy.cpu}. Leave dtype out.")
    settled = replace(policy, dtype=FLOAT16.name) if policy.dtype == "auto" else policy
    planner = Planner(program.graph, profile, settled, program.fingerprints, byte_costs(program.graph, profile))
    planner = replace(planner, offers=planner.widening(WIDENED) if settled.dtype == FLOAT16.name else {})
    found = {f"{settled.dtype} kernels": tune(planner, bench, effort=1 if is_tvm else _SLOW_EMULATION_EFFORT)}
    if is_tvm and core.has_bfmmla and policy.dtype == "auto":
        found |= _with_bfloat16(next(iter(found.values())), bench)

    cycles = partial(_cycles, core, program.graph, profile)
    chosen = min(found, key=lambda name: cycles(found[name].plan))
    fp32 = cycles(replace(planner, costs=costs_of_no_gain(program.graph), offers={}).plan({}))
    note = f"Nothing ran on {policy.cpu}: its rounding was emulated, and its speed is an estimate from its pipes."
    return replace(
        found[chosen],
        verdict=Verdict(found[chosen].verdict.comparisons, frozenset()),
        notes=(*found[chosen].notes, note),
        speedups={name: fp32 / cycles(each.plan) for name, each in found.items()},
        chosen=chosen,
        runtime=f"{policy.goal.runtime} on {policy.cpu}, by estimate and not measured",
    )


def _with_bfloat16(tuned: Tuned, bench: Bench) -> dict[str, Tuned]:
    """bfloat16 is the faster and the coarser, so it gets the heaviest ops that the tolerance has room for."""
    judge, plan, limit = bench.judge, tuned.plan, tuned.plan.policy.limit
    graph, flops = judge.observed.program.graph, judge.observed.profile.flops
    low = (op for op, each in enumerate(plan.ops) if each.dtype == FLOAT16.name and not each.rescaled)
    ops = sorted(
        (op for op in low if graph.ops[op].rule.is_heavy and _has_own_weights(graph, op)), key=lambda op: -flops[op]
    )
    batches = sorted(range(len(tuned.verdict.comparisons)), key=lambda n: -tuned.verdict.comparisons[n].error)
    batches = [number for number in batches if number not in tuned.held_out][:_LIBRARY_BATCHES]

    def leaving(kept: frozenset[int]) -> Plan:
        changed = {op: Decision(plan.ops[op].key, BFLOAT16.name, source=plan.ops[op].source) for op in {*ops} - kept}
        return assemble(graph, plan.policy, plan.fingerprints, [changed.get(*each) for each in enumerate(plan.ops)])

    def trial(kept: frozenset[int]) -> float:
        advance()
        return judge.worst(leaving(kept), batches, True, _BFLOAT16_AIM * limit).error

    with bench.progress.stage("Trying bfloat16") as advance:
        kept = frozenset(fewest_pins(trial, [ops], _BFLOAT16_AIM * limit, _BFLOAT16_TRIALS))
    if len(kept) == len(ops) or (verdict := verify(leaving(kept), judge, bench.progress)).error > AIM * limit:
        return {}
    name = "bfloat16 kernels" + (", and float16 where those miss" if kept else "")
    return {name: replace(tuned, plan=leaving(kept), verdict=verdict)}


def _has_own_weights(graph: Graph, op: int) -> bool:
    """A weight that is read in both low formats would be stored in FP32."""
    roots = (graph.values[each.value].root for each in graph.weights_of(graph.ops[op]))
    return all(len(graph.reads_of(root)) == 1 for root in roots)


def _cycles(core: Core, graph: Graph, profile: Profile, plan: Plan) -> float:
    products = sum(flops / 2 / _PRODUCTS[plan.ops[op].dtype] for op, flops in profile.flops.items())
    made = sum(profile.elements.get(root, 0) for root in graph.aliases if graph.origin(root) is Origin.COMPUTED)
    return (products + _CYCLES_FOR_AN_ELEMENT * made) / core.pipes or 1.0


class _AsOnnxRuntime(Judge):
    """Every run is in torch, with sums that round as that runtime's do."""

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench.judge.observed, self._measurer, slow_kernels=False)
        self._in_torch = bench.judge.objective

    def _measurer(self, plan: Plan) -> Callable[[Case], Comparison]:
        in_torch = self._in_torch(plan)

        def measure(case: Case) -> Comparison:
            with HalfSums():
                return in_torch(Case(case.batch, is_emulated=False))

        return measure


class _AsLibrary(Judge):
    """A real run is one of the very ops that the library is compiled from."""

    can_search_on_real_kernels = False
    may_give_up = True

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench.judge.observed, self._measurer, slow_kernels=True)
        self._bench = bench

    def affordable(self, quickly: bool = False) -> list[int]:
        facts = self.observed.facts
        is_one_call = not self.observed.has_episodes and not self.observed.program.graph.has_state
        first = self.observed.by_entry[self.observed.program.entries[0]]
        return sorted(first, key=lambda number: -facts[number].records)[:_LIBRARY_BATCHES] if is_one_call else []

    def _measurer(self, plan: Plan) -> Callable[[Case], Comparison]:
        from castplan.formats.tvm.blocks import as_library

        observed, metric, program = self.observed, self._bench.metric, self.observed.program
        in_torch = cache(partial(self._bench.judge.objective, plan))

        @cache
        def library() -> tuple[Any, Callable[[Batch], Any]]:
            converted = program.converted(edits(program.graph, plan), self._bench.example, observed.reference(0))
            source: Any = converted.source_for("tvm", program.entries[0])
            return source, as_library(source)

        def measure(case: Case) -> Comparison:
            if case.is_emulated or case.batch not in self.affordable():
                return in_torch()(case._replace(is_emulated=True))
            source, run = library()
            return compare(observed.reference(case.batch), run(source.batch(observed.batches[case.batch])), metric)

        return measure
