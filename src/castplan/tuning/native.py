"""The `native` target: the fastest plan on this device that holds the tolerance."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from castplan.errors import ToleranceError
from castplan.frontends.program import Inputs, Program
from castplan.planning.costs import Costs, time_costs
from castplan.planning.formats import FLOAT16, FP32, LOW_FORMATS
from castplan.planning.graph import Profile
from castplan.planning.plan import PACKED, Plan
from castplan.planning.planner import Planner
from castplan.planning.policy import Policy
from castplan.planning.rules import Kind, rule_for
from castplan.progress import Progress
from castplan.torch_state import seeded
from castplan.tuning.judge import Judge
from castplan.tuning.kernels import KernelTimer, cast_seconds
from castplan.tuning.timing import interleaved, medians
from castplan.tuning.tune import Tuned, tune

_GAIN = 1.03  # a less precise plan must be this much faster than the one in hand
_GAIN_IF_PINNED = 1.10  # and one that needed a search, which leaves it nearer the tolerance
_SEARCH_SECONDS = 20
_TIMING_SECONDS = 1.5
_BASELINE = "FP32"


def tune_native(policy: Policy, judge: Judge, progress: Progress) -> Tuned:
    observed = judge.observed
    by_work = sorted(range(len(observed.batches)), key=lambda number: observed.facts[number].flops)
    typical = observed.batches[by_work[len(by_work) // 2]]
    candidates, notes = _Candidates(policy, judge, progress, typical).all()

    chosen, speedups = _BASELINE, {}
    if len(candidates) > 1:
        with progress.stage("Timing the whole model"):
            speedups = _speedups(observed.program, {name: each.plan for name, each in candidates.items()}, typical)
        for name, speedup in speedups.items():
            is_pinned = any(decision.rule == "measured" for decision in candidates[name].plan.ops)
            gain = _GAIN_IF_PINNED if is_pinned and chosen != _BASELINE else _GAIN
            chosen = name if speedup > gain * speedups.get(chosen, 1.0) else chosen
        if chosen == _BASELINE:
            notes.append("Some low kernels are faster than FP32 on their own, but the whole model is not.")
    tuned = candidates[chosen]
    return replace(tuned, notes=(*tuned.notes, *notes), speedups=speedups, chosen=chosen)


class _Candidates:
    """Tuned plans from the most precise to the least: FP32, packed weights, then each low dtype's kernels."""

    def __init__(self, policy: Policy, judge: Judge, progress: Progress, typical: Inputs) -> None:
        self._policy, self._judge, self._progress = policy, judge, progress
        self._program = program = judge.observed.program
        self._dtypes = list(LOW_FORMATS) if policy.dtype == "auto" else [policy.dtype]

        rules_only = self._planner(self._dtypes[0], None)
        packable = {op for op in program.packable if FLOAT16.name in self._dtypes and rules_only.may_pack(op)}
        with progress.stage("Timing kernels") as advance:
            timer = KernelTimer(program, self._dtypes, packable, advance)
            program.run_fp32(typical, timer)
        self._seconds = timer.seconds
        self._typical: Profile = timer.profile()

    def all(self) -> tuple[dict[str, Tuned], list[str]]:
        found: dict[str, Tuned] = {}
        notes = []
        forces = bool(self._policy.force_low)
        found[_BASELINE] = tune(self._planner(self._dtypes[0], self._no_gain()), self._judge, self._progress)

        packed = {op for op, times in self._seconds.items() if times.get(PACKED, math.inf) * _GAIN < times[FP32]}
        if packed:
            planner = self._planner(FLOAT16.name, self._costs(None, packed))
            tuned = tune(planner, self._judge, self._progress, lambda pins: planner.plan(pins, packed - pins.keys()))
            packed = {op for op, decision in enumerate(tuned.plan.ops) if decision.kernel == PACKED}
            if packed:
                found["packed float16 weights"] = tuned

        for dtype in self._dtypes:
            planner = self._planner(dtype, self._costs(dtype, packed))
            build = partial(planner.plan, packed=packed)
            if not self._has_low_kernels(build({})):
                continue
            # force_low holds the tolerance in the first dtype, or the baseline would have failed.
            with contextlib.suppress(ToleranceError):
                tuned = tune(planner, self._judge, self._progress, build, _SEARCH_SECONDS)
                if self._has_low_kernels(tuned.plan):
                    found[f"{dtype} kernels"] = tuned
                    continue
            notes.append(f"{dtype} kernels are faster here, but none of them holds the tolerance.")
        if len(found) == 1 and not notes and not forces:
            notes.append(self._why_no_gain())
        return found, notes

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


def _speedups(program: Program, plans: Mapping[str, Plan], inputs: Inputs) -> dict[str, float]:
    # With nothing lowered the result is a copy of the Python model, so that is the one to beat.
    original = None if plans[_BASELINE].lowers_anything else program.original()
    modules = {
        name: original if name == _BASELINE and original is not None else program.rewrite(plan)
        for name, plan in plans.items()
    }
    with seeded(program.device):
        calls = {name: program.call(module, inputs) for name, module in modules.items()}
        seconds = medians(interleaved(calls, program.device, _TIMING_SECONDS, fewest_rounds=7))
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
