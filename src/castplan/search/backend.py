"""What the search needs to know of a target, and what it gives back."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import nn

from castplan.base.errors import CastplanError
from castplan.base.progress import Progress
from castplan.core.costs import Costs, costs_of_no_gain
from castplan.core.plan import Plan
from castplan.core.planner import Planner
from castplan.core.policy import Policy
from castplan.core.precisions import EXACT, FLOAT16, FLOAT16_WEIGHTS, FP32, INTEGER_DTYPES, LOW_FORMATS, UNIFORM, Scheme
from castplan.core.targets import FOR_TABLES
from castplan.metrics.gradients import GradientReport
from castplan.metrics.outputs import Metric
from castplan.process.timing import Clock
from castplan.programs.program import Converted, Inputs
from castplan.search.calibration import Group
from castplan.search.frontier import Point
from castplan.search.integers import NEAR_TIE, IntegerSite
from castplan.search.judge import Judge, Verdict
from castplan.search.sites import Family

FP32_NAME = "FP32"
TORCH_NAME = "torch"
INTEGERS = "integers"  # The name of the family of integer plans.
# With fewer weights and less work in a call, rounding the input takes longer than the product could save.
_WEIGHTS_WORTH_INTEGERS, _FLOPS_WORTH_INTEGERS = 1 << 16, 2e7


@dataclass(frozen=True)
class Timing:
    seconds: float  # Of one call, or one whole generation, on a batch of median work.
    prompt_seconds: float | None = None  # For a folder that generates: until its first token.
    tokens_per_second: float | None = None  # After that, for each row.
    memory_bytes: int | None = None  # Of a process that has loaded the file and run the samples.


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
    drafts: Sequence[Any] = ()  # The files in which it was verified.
    gradients: GradientReport | None = None
    timing: Timing | None = None
    fp32_timing: Timing | None = None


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
        self.has_race = policy.goal.is_timed  # Whether its families' plans are timed against each other and FP32.
        self.notes: list[str] = []  # They hold for every result.
        self._sizes: dict[bytes, int] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Every use of the judge or the clock happens inside this block."""
        yield

    def integer_sites(self, planner: Planner, costs_of: Callable[[Group], Mapping[Scheme, float]]) -> list[IntegerSite]:
        """`costs_of` is asked about each group of layers. A table by itself costs only its bytes."""
        calibration, sites = self.judge.observed.calibration, []
        for group in calibration.groups:
            is_free = all(planner.may_round_weights(op, FLOAT16) and op not in planner.forced for op in group.names)
            if is_free and self._is_worth_integers(group.elements, group.layers):
                for_a_table = dict.fromkeys(self.allowed(group, map(Scheme, FOR_TABLES)), 0.0)
                sites.append(IntegerSite(group, costs_of(group) if group.layers else for_a_table, calibration))
        return [site for site in sites if site.costs]

    def _is_worth_integers(self, weights: int, ops: Iterable[int]) -> bool:
        """An early convolution has few weights, but uses each of them at every pixel."""
        flops = sum(self.profile.flops[op] for op in ops) / self.profile.runs
        return bool(self.policy.integers) or weights >= _WEIGHTS_WORTH_INTEGERS or flops >= _FLOPS_WORTH_INTEGERS

    def allowed(self, group: Group, schemes: Iterable[Scheme]) -> list[Scheme]:
        return [
            scheme
            for scheme in schemes
            if scheme.precision.weights in self.integer_dtypes and group.takes(scheme.precision)
        ]

    @cached_property
    def integer_dtypes(self) -> Sequence[str]:
        """The integer dtypes that may be used. There are none if the model has nothing to use them for."""
        policy, program = self.policy, self.program
        allowed = policy.allowed_integers(INTEGER_DTYPES if policy.goal.is_timed else ())
        if policy.integers and not program.encodable:
            raise CastplanError(
                f"The model has no layer that can have {policy.integers} weights. Those are the linear layers, 2-D "
                "convolutions and tables of a Python model, a .pt2 or an ONNX file, but not of TorchScript. Leave "
                "dtype out."
            )
        is_large = self._is_worth_integers(sum(map(self.weights_read_by, program.encodable)), program.encodable)
        is_for_this_cpu = not policy.goal.is_timed or (program.device.type == "cpu" and not policy.cpu)
        if policy.integers and not is_for_this_cpu:
            raise CastplanError(
                f"The integer kernels are for CPUs, and the model is on {program.device}. Leave dtype out, or move the "
                'model. target="generic" gives integer weights on any device.'
            )
        return allowed if policy.goal.integers and is_large and is_for_this_cpu else ()

    def size_of(self, plan: Plan) -> int:
        if plan.digest not in self._sizes:
            self._sizes[plan.digest] = self.program.weight_bytes(self.judge.observed.edits(plan))
        return self._sizes[plan.digest]

    def families(self) -> Iterable[Family]:
        """Gives the target's families of plans, from the most exact to the least."""
        raise NotImplementedError

    @cached_property
    def fp32_plan(self) -> Plan:
        return self.planner(self.dtypes[0], costs_of_no_gain(self.program.graph)).plan()

    def entrants(self, family: Family, plan: Plan) -> Mapping[str, Plan]:
        """The plan under its name in the race, and any others that torch would run in the same way."""
        if family.name == INTEGERS and self.has_race:
            lows = sorted({plan.ops[op].dtype for op in family.costs} - {FP32})
            return {" and ".join([*plan.integer_dtypes, *lows]): plan} if plan.integer_dtypes else {}
        return {family.name: plan}

    def stock_plans(self) -> Mapping[str, Plan]:
        """What the runtime would do by itself. They enter the race if they hold the tolerance as they are."""
        return {}

    def seconds(self, plans: Mapping[str, Plan], is_second_look: bool) -> Mapping[str, float]:
        """The time of one call of each, and under `TORCH_NAME` that of the FP32 model in torch, if that differs."""
        raise NotImplementedError

    def timing(self, plan: Plan, seconds: float) -> Timing:
        """Gives the timing for the report, from the plan's time in the race."""
        return Timing(seconds)

    def why_no_gain(self) -> str:
        """Gives the note for a race in which FP32 had no rival, although the tolerance ruled out none."""
        return "The model has nothing that the rules allow to be lowered."

    def as_reported(self, tuned: Tuned) -> Tuned:
        return tuned

    def converted(self, plan: Plan) -> Converted | None:
        return None

    def keep_only(self, plans: Sequence[Plan]) -> None:
        """Frees what was built for any plan but these."""

    def planner(self, dtype: str, costs: Costs, **options: Any) -> Planner:
        policy = replace(self.policy, dtype=dtype)
        return Planner(self.program.graph, self.profile, policy, self.program.fingerprints, costs, **options)

    def weights_read_by(self, op: int) -> int:
        """Counts the elements of the weights that the op reads."""
        graph = self.program.graph
        return sum(self.profile.weights.get(graph.values[operand.value].root, 0) for operand in graph.ops[op].operands)

    def schemes(self, planner: Planner, is_low: bool, widening: str | None) -> dict[int, list[Scheme]]:
        """For each heavy op that ran: FP32, float16 weights if `widening` names their kernel, and the low dtype."""

        def schemes_of(op: int) -> list[Scheme]:
            may_widen = widening and FLOAT16.name in self.dtypes and planner.may_round_weights(op, FLOAT16)
            widened = [Scheme(FLOAT16_WEIGHTS, str(widening))] if may_widen else []
            return [EXACT, *widened, *([Scheme(UNIFORM[planner.policy.dtype])] if is_low else [])]

        return {op: schemes_of(op) for op in self.profile.flops if self.program.graph.ops[op].rule.is_heavy}


def integer_family(
    planner: Planner, costs: Mapping[int, Mapping[Scheme, float]], byte_cost: float, sites: Sequence[IntegerSite]
) -> Family:
    """Makes a timed target's family of integer plans. If no layer is faster so, it serves only a size limit."""

    def gains(site: IntegerSite) -> bool:
        return min(site.costs.values()) <= NEAR_TIE * sum(min(costs[op].values()) for op in site.group.layers)

    is_wanted = planner.policy.integers or any(gains(site) for site in sites if site.group.layers)
    return Family(INTEGERS, planner, costs, byte_cost, sites, is_for_size_alone=not is_wanted)
