"""Plans for a named ARM CPU, which is not here to be timed: its rounding is emulated, and its cycles are estimated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from castplan.base.errors import CastplanError
from castplan.core.arm_cpus import BY_NAME
from castplan.core.costs import byte_costs
from castplan.core.edits import edits, is_own_weight
from castplan.core.graph import Origin
from castplan.core.plan import Plan
from castplan.core.policy import Policy
from castplan.core.precisions import BFLOAT16, FLOAT16, FP32, UNIFORM, WIDENED, Scheme
from castplan.inputs.samples import Batch
from castplan.metrics.outputs import Comparison, compare
from castplan.ops.half_sums import HalfSums
from castplan.search.backend import Backend, Bench, Tuned
from castplan.search.judge import Judge, Verdict
from castplan.search.objectives import Case
from castplan.search.sites import Family

_LIBRARY_BATCHES = 4
_SLOW_EMULATION_EFFORT = 1 / 30
# The products that one pipe completes in a cycle, less what each loop spends on moving its sums and operands.
_PRODUCTS = {FP32: 4.0, FLOAT16.name: 7.0, BFLOAT16.name: 12.0}
_CYCLES_FOR_AN_ELEMENT = 0.5  # For each number that an op makes, whatever its precision.


class ForArm(Backend):
    checks = 5

    def __init__(self, policy: Policy, bench: Bench) -> None:
        super().__init__(policy, bench)
        self._core, self._is_tvm = BY_NAME[str(policy.cpu)], policy.target == "tvm"
        self.judge = _AsLibrary(bench) if self._is_tvm else _AsOnnxRuntime(bench)
        self.effort = 1 if self._is_tvm else _SLOW_EMULATION_EFFORT
        self.runtime = f"{policy.goal.runtime} on {policy.cpu}, by estimate and not measured"
        self.notes.append(
            f"Nothing ran on {policy.cpu}: its rounding was emulated, and its speed is an estimate from its pipes."
        )

    def families(self) -> Sequence[Family]:
        """bfloat16 is the faster and the coarser, so it gets the ops that the tolerance has room for."""
        graph, dtype, has_bfloat16 = self.program.graph, self.dtypes[0], self._is_tvm and self._core.has_bfmmla
        if dtype == BFLOAT16.name and not has_bfloat16:
            raise CastplanError(
                f"{self.policy.goal.runtime} has no bfloat16 arithmetic on {self.policy.cpu}. Leave dtype out."
            )
        planner = self.planner(dtype, byte_costs(graph, self.profile))
        offered = self.schemes(planner, is_low=True, widening=WIDENED)
        if has_bfloat16 and self.policy.dtype == "auto":
            bfloat16 = self.planner(BFLOAT16.name, planner.costs)
            for op, schemes in offered.items():
                # A weight that is read in both low formats would be stored in FP32.
                has_own_weights = all(is_own_weight(graph, weight) for weight in graph.weights_of(graph.ops[op]))
                schemes += [Scheme(UNIFORM[BFLOAT16.name])] if has_own_weights and bfloat16.may_switch_to(op) else []
        costs = {
            op: {scheme: self._cycles(op, scheme.precision.arithmetic) for scheme in schemes}
            for op, schemes in offered.items()
        }
        return [Family(f"{dtype} kernels", planner, costs, _CYCLES_FOR_AN_ELEMENT / 4)]

    def entrants(self, family: Family, plan: Plan) -> Mapping[str, Plan]:
        dtypes = {plan.ops[op].dtype for op in family.costs} - {FP32}
        if BFLOAT16.name not in dtypes:
            return {family.name: plan}
        return {"bfloat16 kernels" + (", and float16 where those miss" if len(dtypes) > 1 else ""): plan}

    def seconds(self, plans: Mapping[str, Plan], is_second_look: bool) -> Mapping[str, float]:
        """Estimated cycles stand in for seconds, so only the ratios between plans mean anything."""
        graph, profile = self.program.graph, self.profile
        made = sum(profile.elements.get(root, 0) for root in graph.aliases if graph.origin(root) is Origin.COMPUTED)
        light = 1 + _CYCLES_FOR_AN_ELEMENT * made / profile.runs
        return {
            name: light + sum(self._cycles(op, plan.ops[op].dtype) for op in profile.flops)
            for name, plan in plans.items()
        }

    def as_reported(self, tuned: Tuned) -> Tuned:
        return replace(tuned, verdict=Verdict(tuned.verdict.comparisons, frozenset()))

    def _cycles(self, op: int, dtype: str) -> float:
        return self.profile.flops[op] / self.profile.runs / 2 / _PRODUCTS[dtype]


class _AsOnnxRuntime(Judge):
    """A judge that runs every plan in torch, with sums that round as ONNX Runtime's do on ARM."""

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
    """A judge whose real runs compute, in torch, the same ops that the TVM library is compiled from."""

    can_search_on_real_kernels = False
    has_dear_runs = True

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench.judge.observed, self._measurer, slow_kernels=True)
        self._bench = bench

    def affordable(self, quickly: bool = False) -> list[int]:
        facts = self.observed.facts
        is_one_call = self.observed.most_calls == 1 and not self.observed.program.graph.has_state
        first = self.observed.by_entry[self.observed.program.entries[0]]
        return sorted(first, key=lambda number: -facts[number].records)[:_LIBRARY_BATCHES] if is_one_call else []

    def _measurer(self, plan: Plan) -> Callable[[Case], Comparison]:
        from castplan.backends.tvm.blocks import as_library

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
            return compare(
                observed.reference(case.batch), run(source.batch(observed.batches[case.batch])), metric, observed.scales
            )

        return measure
