"""What the search needs to know of a target, and what it gives back."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import nn

from castplan.base.progress import Progress
from castplan.core.costs import Costs, costs_of_no_gain
from castplan.core.plan import Plan
from castplan.core.planner import Planner
from castplan.core.policy import Policy
from castplan.core.precisions import EXACT, FLOAT16, FLOAT16_WEIGHTS, LOW_FORMATS, UNIFORM, Scheme
from castplan.metrics.gradients import GradientReport
from castplan.metrics.outputs import Metric
from castplan.process.timing import Clock
from castplan.programs.program import Converted, Inputs
from castplan.search.frontier import Point
from castplan.search.judge import Judge, Verdict
from castplan.search.sites import Family

FP32_NAME = "FP32"
TORCH_NAME = "torch"


@dataclass(frozen=True)
class Tuned:
    plan: Plan
    verdict: Verdict
    held_out: tuple[int, ...]  # The batches that took no part in the search.
    notes: tuple[str, ...] = ()
    predicted_error: float | None = None  # What the measurements of the parts gave, before the whole was run.
    frontier: tuple[Point, ...] = ()
    # For a timed target, each whole-model candidate's speed over FP32's, and the name of the one that won.
    speedups: Mapping[str, float] = field(default_factory=dict)
    chosen: str | None = None
    runtime: str | None = None  # Where those speeds were measured, if that is not torch.
    speedup_over_torch: float | None = None  # The result's speed there, over the FP32 model's in torch.
    module: nn.Module | None = None  # It is given if the result is more than the rewritten graph.
    converted: Converted | None = None  # The rewritten graph, if tuning has built it already.
    gradients: GradientReport | None = None


@dataclass(frozen=True)
class Bench:
    """What a target tunes with."""

    judge: Judge
    clock: Clock
    progress: Progress
    metric: Metric
    example: Inputs  # It has the sizes that the graph was traced with.


class Backend:
    """A target that is not timed needs only `families`."""

    runtime: str | None = None  # Where it is timed, if that is not torch.
    twin_of_fp32: str | None = None  # An entrant that runs FP32's own kernels, which then needs no file of its own.
    effort = 1.0  # It scales the number of trials that a family gets.
    checks = 8  # How many plans of a family may fail their real runs, before it is given up.

    def __init__(self, policy: Policy, bench: Bench) -> None:
        self.policy, self.bench, self.judge = policy, bench, bench.judge
        self.program, self.profile = bench.judge.observed.program, bench.judge.observed.profile
        self.dtypes = list(LOW_FORMATS) if policy.dtype == "auto" else [policy.dtype]
        self.notes: list[str] = []  # They hold for every result.

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around all that asks the judge or the clock."""
        yield

    def families(self) -> Iterable[Family]:
        """From the most exact to the least."""
        raise NotImplementedError

    @cached_property
    def fp32_plan(self) -> Plan:
        return self.planner(self.dtypes[0], costs_of_no_gain(self.program.graph)).plan()

    def entrants(self, family: Family, plan: Plan) -> Mapping[str, Plan]:
        """The plan under its name in the race, and any others that have its errors."""
        return {family.name: plan}

    def stock_plans(self) -> Mapping[str, Plan]:
        """What the runtime would do by itself. They enter the race if they hold the tolerance as they are."""
        return {}

    def seconds(self, plans: Mapping[str, Plan], is_second_look: bool) -> Mapping[str, float]:
        """The time of one call of each, and under `TORCH_NAME` that of the FP32 model in torch, if that differs."""
        raise NotImplementedError

    def why_no_gain(self) -> str:
        """For a race in which FP32 had no rival, although the tolerance ruled out none."""
        return "The model has nothing that the rules allow to be lowered."

    def as_reported(self, tuned: Tuned) -> Tuned:
        return tuned

    def converted(self, plan: Plan) -> Converted | None:
        return None

    def keep_only(self, plans: Sequence[Plan]) -> None:
        """Frees what was built for any other."""

    def planner(self, dtype: str, costs: Costs, **options: Any) -> Planner:
        policy = replace(self.policy, dtype=dtype)
        return Planner(self.program.graph, self.profile, policy, self.program.fingerprints, costs, **options)

    def weights_read_by(self, op: int) -> int:
        """The number of their elements."""
        graph = self.program.graph
        return sum(self.profile.weights.get(graph.values[each.value].root, 0) for each in graph.ops[op].operands)

    def schemes(self, planner: Planner, is_low: bool, widening: str | None) -> dict[int, list[Scheme]]:
        """For each heavy op that ran: FP32, float16 weights if `widening` names their kernel, and the low dtype."""

        def schemes_of(op: int) -> list[Scheme]:
            may_widen = widening and FLOAT16.name in self.dtypes and planner.may_round_weights(op, FLOAT16)
            widened = [Scheme(FLOAT16_WEIGHTS, str(widening))] if may_widen else []
            return [EXACT, *widened, *([Scheme(UNIFORM[planner.policy.dtype])] if is_low else [])]

        return {op: schemes_of(op) for op in self.profile.flops if self.program.graph.ops[op].rule.is_heavy}
