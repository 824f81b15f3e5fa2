"""The `native` target: the fastest plan on this device that holds the tolerance."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import nn

from castplan.base.errors import ToleranceError
from castplan.base.log import caught, log
from castplan.kernels.registry import KERNELS
from castplan.planning.costs import Costs, costs_of_no_gain, time_costs
from castplan.planning.edits import edits
from castplan.planning.plan import Decision, Plan
from castplan.planning.planner import Offers, Planner, assemble
from castplan.planning.policy import Policy
from castplan.planning.precisions import DEFAULT, FLOAT16, FLOAT16_WEIGHTS, FP32, FULL, LOW_FORMATS, UNIFORM, Precision
from castplan.planning.ranges import Reason
from castplan.torchlib.program import Inputs, Program
from castplan.torchlib.state import seeded
from castplan.torchlib.timing import Clock
from castplan.tuning.observe import Observed
from castplan.tuning.op_timing import OpTimer, cast_seconds
from castplan.tuning.search import Bench, Build, Tuned, tune

GAIN = 1.03  # A less precise plan must be this many times as fast as the one in hand.
_GAIN_IF_PINNED = 1.10  # A plan that needed a search is nearer the tolerance, so it must gain more.
_SEARCH_EFFORT = 1 / 3  # There are several candidates to search for.
TIMING_SECONDS = 1.5
_BASELINE = "FP32"


def tune_native(policy: Policy, bench: Bench) -> Tuned:
    observed = bench.judge.observed
    typical = typical_batches(observed)
    candidates, notes = _Candidates(policy, bench, typical).all()

    chosen, speedups = _BASELINE, {}
    if len(candidates) > 1:
        with bench.progress.stage("Timing the whole model"):
            plans = {name: each.plan for name, each in candidates.items()}
            speedups = _speedups(observed.program, plans, typical, bench.clock)
        for name, speedup in speedups.items():
            is_pinned = any(decision.rule == "measured" for decision in candidates[name].plan.ops)
            gain = _GAIN_IF_PINNED if is_pinned and candidates[chosen].plan.lowers_anything else GAIN
            chosen = name if speedup > gain * speedups.get(chosen, 1.0) else chosen
        if chosen == _BASELINE:
            notes.append("Some low kernels are faster than FP32 on their own, but the whole model is not.")
    log.info("The candidates' speeds against FP32 are %s, so %s is chosen.", speedups, chosen)
    tuned = candidates[chosen]
    return replace(tuned, notes=(*tuned.notes, *notes), speedups=speedups, chosen=chosen)


def typical_batches(observed: Observed) -> list[Inputs]:
    return [observed.batches[number] for number in observed.typical()]


def calling_all(program: Program, module: nn.Module, batches: Sequence[Inputs]) -> Callable[[], object]:
    calls = [program.call(module, inputs) for inputs in batches]
    return lambda: [call() for call in calls]


class _Candidates:
    """Tuned plans from the most precise to the least: FP32, low weights alone, then low arithmetic."""

    def __init__(self, policy: Policy, bench: Bench, typical: Sequence[Inputs]) -> None:
        self._policy, self._bench = policy, bench
        self._program = program = bench.judge.observed.program
        self._dtypes = list(LOW_FORMATS) if policy.dtype == "auto" else [policy.dtype]
        rules_only = self._planner(self._dtypes[0], costs_of_no_gain(self._program.graph), {})

        def precisions(op: int) -> list[Precision]:
            may_round = (
                op in program.layers and FLOAT16.name in self._dtypes and rules_only.may_round_weights(op, FLOAT16)
            )
            return [FULL, *(UNIFORM[dtype] for dtype in self._dtypes), *([FLOAT16_WEIGHTS] if may_round else [])]

        with bench.progress.stage("Timing kernels") as advance:
            self._timer = OpTimer(program, precisions, bench.clock, advance)
            for inputs in typical:
                program.observe(inputs, self._timer)
        self._seconds, self._typical = self._timer.seconds, self._timer.profile()
        # The ops that fall back to low weights rather than to FP32.
        self._low_weights = set(filter(self._gains_from_low_weights, self._seconds))

    def all(self) -> tuple[dict[str, Tuned], list[str]]:
        baseline = self._planner(self._dtypes[0], costs_of_no_gain(self._program.graph), {})
        found = {_BASELINE: tune(baseline, self._bench)}
        notes = []

        planner = self._timed_planner(FLOAT16.name, self._costs(None)) if self._low_weights else baseline
        tuned = self._tuned(replace(planner, offers=self._offers(), searched=FLOAT16_WEIGHTS))
        decisions = enumerate(tuned.plan.ops if tuned else ())
        self._low_weights = {op for op, each in decisions if each.precision is FLOAT16_WEIGHTS}
        if tuned and tuned.plan.is_device_specific:
            found["packed float16 weights" if self._low_weights else "prepacked FP32 weights"] = tuned

        for dtype in self._dtypes:
            planner = self._timed_planner(dtype, self._costs(dtype))
            if not self._has_low_kernels(planner.plan({})):
                continue
            tuned = self._tuned(planner)
            if tuned is None or not self._has_low_kernels(tuned.plan):
                notes.append(f"{dtype} kernels are faster here, but none of them holds the tolerance.")
                continue
            found[f"{dtype} kernels"] = tuned
            if dtype != FLOAT16.name and (mixed := self._with_float16(tuned.plan, planner)):
                found[f"{dtype} and float16 kernels"] = mixed
        if not any(each.plan.lowers_anything for each in found.values()) and not notes:
            notes.append(self._why_no_gain())
        return found, notes

    def _gains_from_low_weights(self, op: int) -> bool:
        times, kernels = self._seconds[op], self._timer.kernels[op]
        if FLOAT16_WEIGHTS not in times:
            return False
        if op in self._timer.with_few_rows and self._program.graph.cache:
            return True  # Decoding waits for weights from memory, while an op that is timed finds its own in the cache.
        # Where FP32 needs prepared weights too, a near-tie on a few rows goes to the kernel that is faster on one.
        may_tie = op in self._timer.with_few_rows and FULL in kernels
        allowance = KERNELS[kernels[FLOAT16_WEIGHTS]].few_rows_allowance if may_tie else None
        return times[FLOAT16_WEIGHTS] < times[FULL] * (allowance or 1 / GAIN)

    def _offers(self) -> Offers:
        return {
            op: {each: name for each, name in kernels.items() if each is not FLOAT16_WEIGHTS or op in self._low_weights}
            for op, kernels in self._timer.kernels.items()
        }

    def _tuned(self, planner: Planner, build: Build | None = None) -> Tuned | None:
        try:
            return tune(planner, self._bench, build, _SEARCH_EFFORT)
        except ToleranceError:
            caught("This candidate is out. The FP32 one holds the tolerance.")
            return None

    def _with_float16(self, plan: Plan, planner: Planner) -> Tuned | None:
        """Gives float16 to single ops: those for which it is faster, and those that were pinned for lack of digits."""
        if FLOAT16.name not in self._dtypes:
            return None
        float16, precision = self._timed_planner(FLOAT16.name, planner.costs), UNIFORM[FLOAT16.name]

        def gains(op: int) -> bool:
            node, times = planner.graph.ops[op], self._seconds[op]
            values = (*(operand.value for operand in node.operands[:1]), *node.results)
            casts = sum(planner.costs.casts[value] for value in values) / 1e9
            return (times[precision] + casts) * _GAIN_IF_PINNED < times[plan.ops[op].precision]

        switched = {op for op in self._seconds if float16.may_switch_to(op) and gains(op)}
        measured = {op: Reason(each.rule, each.reason) for op, each in enumerate(plan.ops) if each.rule == "measured"}

        def build(pins: Mapping[int, Reason]) -> Plan:
            ops = list(planner.plan({**measured, **pins}).ops)
            for op in switched - pins.keys():
                kernel = planner.offers[op].get(precision, DEFAULT)
                ops[op] = Decision(ops[op].key, FLOAT16.name, kernel, source=ops[op].source)
            return assemble(planner.graph, planner.policy, planner.fingerprints, ops)

        return self._tuned(planner, build) if switched else None

    def _timed_planner(self, dtype: str, costs: Costs) -> Planner:
        return self._planner(dtype, costs, self._offers())

    def _planner(self, dtype: str, costs: Costs, offers: Offers) -> Planner:
        program, profile = self._program, self._bench.judge.observed.profile
        return Planner(program.graph, profile, replace(self._policy, dtype=dtype), program.fingerprints, costs, offers)

    def _costs(self, dtype: str | None) -> Costs:
        """The costs are in nanoseconds. With no `dtype`, no op gains from a low kernel."""
        graph = self._program.graph
        any_cast, each_element = cast_seconds(dtype or FLOAT16.name, self._bench.clock)
        casts = {
            value: _nanoseconds(any_cast + each_element * self._typical.elements.get(value, 0))
            for value in range(len(graph.values))
        }
        never = -_nanoseconds(math.inf)
        savings = {op: never for op, each in enumerate(graph.ops) if each.rule.is_heavy}
        verdicts = dict.fromkeys(savings, "it did not run in the batch that was timed")
        for op, times in self._seconds.items():
            otherwise = times[FLOAT16_WEIGHTS if op in self._low_weights else FULL]
            if dtype and times[UNIFORM[dtype]] < math.inf:
                savings[op] = _nanoseconds(otherwise) - _nanoseconds(times[UNIFORM[dtype]])
            verdicts[op] = _compared(times)
        return time_costs(graph, casts, savings, verdicts)

    def _has_low_kernels(self, plan: Plan) -> bool:
        return any(plan.ops[op].dtype != FP32 for op in self._seconds)

    def _why_no_gain(self) -> str:
        if not self._seconds:
            return "The model has no matmul, convolution or attention to speed up."
        op, times = max(self._seconds.items(), key=lambda item: item[1][FULL])
        return (
            "No low kernel that the rules allow is faster than FP32 on this device once its casts are counted. "
            f"For the slowest op, {self._program.graph.ops[op].key}, {_compared(times)}."
        )


def _speedups(program: Program, plans: Mapping[str, Plan], batches: Sequence[Inputs], clock: Clock) -> dict[str, float]:
    # With nothing lowered the result is a copy of the Python model, so that is the one to beat.
    original = None if plans[_BASELINE].lowers_anything else program.original()
    modules = {
        name: original if name == _BASELINE and original is not None else program.build(edits(program.graph, plan))
        for name, plan in plans.items()
    }
    with seeded(program.device):
        calls = {name: calling_all(program, module, batches) for name, module in modules.items()}
        seconds = clock.compare(calls, TIMING_SECONDS, rounds=7)
    return {name: seconds[_BASELINE] / each for name, each in seconds.items() if name != _BASELINE}


def _compared(times: Mapping[Precision, float]) -> str:
    speeds = (
        f"{each.name} {times[FULL] / seconds:.2f}x" if seconds < math.inf else f"{each.name} far slower or missing"
        for each, seconds in times.items()
        if each is not FULL
    )
    return f"speed against FP32: {', '.join(speeds)}"


def _nanoseconds(seconds: float) -> int:
    return int(min(seconds, 1e6) * 1e9) + 1
