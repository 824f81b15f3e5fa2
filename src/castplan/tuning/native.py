"""The `native` target: the fastest plan on this device that holds the tolerance."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from castplan.base.errors import ToleranceError
from castplan.base.progress import Progress
from castplan.planning.costs import Costs, time_costs
from castplan.planning.formats import FLOAT16, FP32, LOW_FORMATS
from castplan.planning.graph import Profile
from castplan.planning.plan import DEFAULT, PACKED, PREPACKED, Decision, Plan
from castplan.planning.planner import Planner, assemble
from castplan.planning.policy import Policy
from castplan.planning.ranges import Reason
from castplan.planning.rules import Kind, rule_for
from castplan.torchlib.program import Inputs, Program
from castplan.torchlib.state import seeded
from castplan.torchlib.timing import interleaved, medians
from castplan.tuning.judge import Judge
from castplan.tuning.kernels import KernelTimer, cast_seconds
from castplan.tuning.observe import Observed
from castplan.tuning.tune import Build, Tuned, tune

GAIN = 1.03  # a less precise plan must be this much faster than the one in hand
_GAIN_IF_PINNED = 1.10  # and one that needed a search, which leaves it nearer the tolerance
# On a prompt, packed float16 weights tie with prepacked FP32 ones. With half the bytes, they decode twice as fast.
_PACKED_MAY_LOSE = 1.2
_SEARCH_SECONDS = 20
TIMING_SECONDS = 1.5
_BASELINE = "FP32"


def tune_native(policy: Policy, judge: Judge, progress: Progress) -> Tuned:
    observed = judge.observed
    typical = typical_batch(observed)
    candidates, notes = _Candidates(policy, judge, progress, typical).all()

    chosen, speedups = _BASELINE, {}
    if len(candidates) > 1:
        with progress.stage("Timing the whole model"):
            speedups = _speedups(observed.program, {name: each.plan for name, each in candidates.items()}, typical)
        for name, speedup in speedups.items():
            is_pinned = any(decision.rule == "measured" for decision in candidates[name].plan.ops)
            gain = _GAIN_IF_PINNED if is_pinned and candidates[chosen].plan.lowers_anything else GAIN
            chosen = name if speedup > gain * speedups.get(chosen, 1.0) else chosen
        if chosen == _BASELINE:
            notes.append("Some low kernels are faster than FP32 on their own, but the whole model is not.")
    tuned = candidates[chosen]
    return replace(tuned, notes=(*tuned.notes, *notes), speedups=speedups, chosen=chosen)


def typical_batch(observed: Observed) -> Inputs:
    by_work = sorted(range(len(observed.batches)), key=lambda number: observed.facts[number].flops)
    return observed.batches[by_work[len(by_work) // 2]]


class _Candidates:
    """Tuned plans from the most precise to the least: FP32, packed weights, then low kernels."""

    def __init__(self, policy: Policy, judge: Judge, progress: Progress, typical: Inputs) -> None:
        self._policy, self._judge, self._progress = policy, judge, progress
        self._program = program = judge.observed.program
        self._dtypes = list(LOW_FORMATS) if policy.dtype == "auto" else [policy.dtype]

        rules_only = self._planner(self._dtypes[0], None)
        packable = {op for op in program.packable if FLOAT16.name in self._dtypes and rules_only.may_pack(op)}
        with progress.stage("Timing kernels") as advance:
            timer = KernelTimer(program, self._dtypes, packable, advance)
            program.run_fp32(typical, timer)
        self._seconds, self._prepacked = timer.seconds, timer.prepacked
        self._near_ties = timer.with_few_rows & timer.prepacked[FP32]
        self._typical: Profile = timer.profile()

    def all(self) -> tuple[dict[str, Tuned], list[str]]:
        baseline = self._planner(self._dtypes[0], self._no_gain())
        found = {_BASELINE: tune(baseline, self._judge, self._progress)}
        notes = []

        packed = set(filter(self._is_best_packed, self._seconds))
        planner = self._planner(FLOAT16.name, self._costs(None, packed)) if packed else baseline
        if packed or self._prepacked[FP32]:
            tuned = self._tuned(planner, lambda pins: planner.plan(pins, packed - pins.keys()))
            packed = {op for op, each in enumerate(tuned.plan.ops if tuned else ()) if each.kernel == PACKED}
            if tuned and tuned.plan.is_device_specific:
                found["packed float16 weights" if packed else "prepacked FP32 weights"] = tuned

        for dtype in self._dtypes:
            planner = self._planner(dtype, self._costs(dtype, packed))
            build = partial(planner.plan, packed=packed)
            if not self._has_low_kernels(build({})):
                continue
            tuned = self._tuned(planner, build)
            if tuned is None or not self._has_low_kernels(tuned.plan):
                notes.append(f"{dtype} kernels are faster here, but none of them holds the tolerance.")
                continue
            found[f"{dtype} kernels"] = tuned
            if dtype != FLOAT16.name and (mixed := self._with_float16(tuned.plan, planner, packed)):
                found[f"{dtype} and float16 kernels"] = mixed
        if not any(each.plan.lowers_anything for each in found.values()) and not notes:
            notes.append(self._why_no_gain())
        return found, notes

    def _is_best_packed(self, op: int) -> bool:
        times = self._seconds[op]
        return times.get(PACKED, math.inf) < times[FP32] * (_PACKED_MAY_LOSE if op in self._near_ties else 1 / GAIN)

    def _tuned(self, planner: Planner, build: Build) -> Tuned | None:
        def with_kernels(pins: Mapping[int, Reason]) -> Plan:
            plan = build(pins)
            ops = (
                replace(each, kernel=PREPACKED) if op in self._prepacked[each.dtype] and _is_plain(each) else each
                for op, each in enumerate(plan.ops)
            )
            return replace(plan, ops=tuple(ops))

        try:
            return tune(planner, self._judge, self._progress, with_kernels, _SEARCH_SECONDS)
        except ToleranceError:  # the baseline holds it, so only this candidate is out
            return None

    def _with_float16(self, plan: Plan, planner: Planner, packed: set[int]) -> Tuned | None:
        """Gives float16 to single ops: those for which it is faster, and those that were pinned for lack of digits."""
        if FLOAT16.name not in self._dtypes:
            return None
        float16 = self._planner(FLOAT16.name, planner.costs)

        def gains(op: int, decision: Decision) -> bool:
            values = (
                *(operand.value for operand in planner.graph.ops[op].operands[:1]),
                *planner.graph.ops[op].results,
            )
            casts = sum(planner.costs.casts[value] for value in values) / 1e9
            now = self._seconds[op][PACKED if decision.kernel == PACKED else decision.dtype]
            return (self._seconds[op][FLOAT16.name] + casts) * _GAIN_IF_PINNED < now

        switched = {op for op in self._seconds if float16.may_switch_to(op) and gains(op, plan.ops[op])}
        measured = {op: Reason(each.rule, each.reason) for op, each in enumerate(plan.ops) if each.rule == "measured"}

        def build(pins: Mapping[int, Reason]) -> Plan:
            ops = (
                Decision(each.key, FLOAT16.name, source=each.source) if op in switched - pins.keys() else each
                for op, each in enumerate(planner.plan({**measured, **pins}, packed).ops)
            )
            return assemble(planner.graph, planner.policy, planner.fingerprints, list(ops))

        return self._tuned(planner, build) if switched else None

    def _planner(self, dtype: str, costs: Costs | None) -> Planner:
        observed, program = self._judge.observed, self._program
        policy = replace(self._policy, dtype=dtype)
        return Planner(program.graph, observed.profile, policy, program.fingerprints, costs or self._no_gain())

    def _no_gain(self) -> Costs:
        graph = self._program.graph
        verdicts = dict.fromkeys(range(len(graph.ops)), "lowering it does not make the model faster on this device")
        casts = dict.fromkeys(range(len(graph.values)), 1)
        return Costs(casts, {}, dict.fromkeys(graph.aliases, 0), verdicts=verdicts)

    def _costs(self, dtype: str | None, packed: set[int]) -> Costs:
        """In nanoseconds. With no `dtype`, no op gains from a low kernel."""
        graph = self._program.graph
        any_cast, each_element = cast_seconds(dtype or FLOAT16.name, self._program.device)
        casts = {
            value: _nanoseconds(any_cast + each_element * self._typical.elements.get(value, 0))
            for value in range(len(graph.values))
        }
        never = -_nanoseconds(math.inf)
        savings = {op: never for op, each in enumerate(graph.ops) if rule_for(each).kind is Kind.HEAVY}
        verdicts = dict.fromkeys(savings, "it did not run in the batch that was timed")
        for op, times in self._seconds.items():
            otherwise = times[PACKED if op in packed else FP32]
            if dtype and times[dtype] < math.inf:
                savings[op] = _nanoseconds(otherwise) - _nanoseconds(times[dtype])
            verdicts[op] = _compared(times)
        return time_costs(graph, casts, savings, verdicts)

    def _has_low_kernels(self, plan: Plan) -> bool:
        return any(plan.ops[op].dtype != FP32 for op in self._seconds)

    def _why_no_gain(self) -> str:
        if not self._seconds:
            return "The model has no matmul, convolution or attention to speed up."
        op, times = max(self._seconds.items(), key=lambda item: item[1][FP32])
        return (
            "No low kernel that the rules allow is faster than FP32 on this device once its casts are counted. "
            f"For the slowest op, {self._program.graph.ops[op].key}, {_compared(times)}."
        )


def _is_plain(decision: Decision) -> bool:
    """What the user or the author pinned keeps the very kernel that it had."""
    return decision.kernel == DEFAULT and not decision.rescaled and decision.rule not in ("keep_fp32", "author")


def _speedups(program: Program, plans: Mapping[str, Plan], inputs: Inputs) -> dict[str, float]:
    # With nothing lowered the result is a copy of the Python model, so that is the one to beat.
    original = None if plans[_BASELINE].lowers_anything else program.original()
    modules = {
        name: original if name == _BASELINE and original is not None else program.rewrite(plan)
        for name, plan in plans.items()
    }
    with seeded(program.device):
        calls = {name: program.call(module, inputs) for name, module in modules.items()}
        seconds = medians(interleaved(calls, program.device, TIMING_SECONDS, fewest_rounds=7))
    return {name: seconds[_BASELINE] / each for name, each in seconds.items() if name != _BASELINE}


def _compared(times: Mapping[str, float]) -> str:
    speeds = (
        f"{kernel} {times[FP32] / seconds:.2f}x" if seconds < math.inf else f"{kernel} far slower or missing"
        for kernel, seconds in times.items()
        if kernel != FP32
    )
    return f"speed against FP32: {', '.join(speeds)}"


def _nanoseconds(seconds: float) -> int:
    return int(min(seconds, 1e6) * 1e9) + 1
