"""Takes a plan's pins and scales away again, to show what each is worth. Every run is emulated."""

from collections.abc import Iterable
from dataclasses import replace

from castplan.base.log import caught
from castplan.base.progress import Progress
from castplan.core.graph import Origin, Trait
from castplan.core.plan import Plan
from castplan.core.planner import assemble
from castplan.core.precisions import DEFAULT
from castplan.core.rules import Kind, Tier
from castplan.metrics.outputs import Metric
from castplan.programs.program import OpFailure
from castplan.report.details import Prevented
from castplan.report.text import is_pin
from castplan.search.drift import Drift
from castplan.search.objectives import Case, output_error
from castplan.search.observe import Observed

_SECONDS = 30  # This becomes a number of trials without a clock, so that the page is reproducible.
_FEWEST_TRIALS = 24
_FOR_SPEED = ("placement", "timing")


class Ablation:
    def __init__(self, observed: Observed, plan: Plan, metric: Metric) -> None:
        self._observed, self._plan, self._metric = observed, plan, metric
        self._program, self._graph = observed.program, observed.program.graph
        self._held = [op for op, decision in enumerate(plan.ops) if decision.rescaled or not decision.lowered]

    def error_of(self, plan: Plan) -> float:
        measure, numbers = output_error(self._observed, self._metric, plan), range(len(self._observed.batches))
        return max(measure(Case(number, is_emulated=True, is_trial=True)).error for number in numbers)

    def errors_by_op(self) -> tuple[dict[int, float], dict[int, float]]:
        """Each op's error on the first batch, under the plan and with everything low that can be."""
        drift, edits = Drift(self._program, self._observed.batches[0]), self._observed.edits
        all_low = self._without(op for op in self._held if not self._why_untried(op))
        return drift.errors(edits(self._plan), emulate=True), drift.errors(edits(all_low), emulate=True)

    def prevented(self, progress: Progress) -> list[Prevented]:
        """One op at a time while the trials last, pins first. The rest are tried together, by rule."""
        decisions = self._plan.ops
        held = [op for op in self._held if is_pin(decisions[op]) or decisions[op].rule not in _FOR_SPEED]
        untried = [Prevented((op,), why) for op in held if (why := self._why_untried(op))]
        tried = [op for op in held if not self._why_untried(op)]
        most = self._affordable_trials()
        alone = set(tried if len(tried) <= most else [op for op in tried if is_pin(decisions[op])][:most])
        groups: dict[object, list[int]] = {}
        for op in tried:
            groups.setdefault(op if op in alone else (decisions[op].rule, is_pin(decisions[op])), []).append(op)

        found = []
        with progress.stage("Measuring what each pin prevents", len(groups)) as advance:
            for group in groups.values():
                try:
                    found.append(Prevented(tuple(group), self.error_of(self._without(group))))
                except OpFailure as failure:
                    caught("The page shows the failure instead of an error.")
                    found.append(Prevented(tuple(group), f"fails in {self._plan.policy.dtype} ({failure})"))
                advance()
        return found + untried

    def _affordable_trials(self) -> int:
        """From rough costs on two cores: the FLOPs, the elements cast, and the Python work for each op."""
        profile, ops = self._observed.profile, len(self._graph.ops)
        seconds = sum(profile.flops.values()) / 1e11 + sum(profile.elements.values()) / 2e9 + ops * 6e-4
        return max(int(_SECONDS / max(seconds, 0.01)), _FEWEST_TRIALS)

    def _tied_to(self, op: int) -> set[int]:
        return {op}.union(*(self._graph.writers[root] for root in self._graph.ops[op].writes))

    def _why_untried(self, op: int) -> str | None:
        """Some kernels corrupt memory when they are given a dtype or an index that they do not expect."""
        for tied in self._tied_to(op):
            node, name = self._graph.ops[tied], self._plan.ops[tied].rule
            if any(self._graph.origin(root) is not Origin.COMPUTED for root in node.writes):
                return "not tried: the tensor that it writes outlives the call"
            if node.is_declared_fp32:
                return "not tried: a pin on the model or a contract holds it"
            if tied not in self._observed.profile.flops or name == "unseen":
                return "not tried: these batches do not reach it"
            is_risky = node.rule is Kind.SAMPLING or (name == "exact-path" and self._program.device.type != "cpu")
            if is_risky or Trait.CUSTOM in node.traits or node.rule.tier is Tier.FIXED:
                return "not tried: it may have no safe low kernel"
        return None

    def _without(self, held: Iterable[int]) -> Plan:
        plan, freed = self._plan, set().union(*map(self._tied_to, held))
        decisions = [
            replace(decision, dtype=plan.policy.dtype, kernel=DEFAULT, scales=(1.0, 1.0)) if op in freed else decision
            for op, decision in enumerate(plan.ops)
        ]
        return assemble(self._graph, plan.policy, plan.fingerprints, decisions)
