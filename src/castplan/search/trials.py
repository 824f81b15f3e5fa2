"""Runs a search's choices as plans: quickly on a few samples, and then for real on all."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

from castplan.base.errors import CastplanError, figure
from castplan.base.log import caught, log
from castplan.base.progress import Progress
from castplan.core.plan import Plan
from castplan.core.precisions import FP32
from castplan.core.ranges import Reason
from castplan.metrics.outputs import Comparison, overall, power_of
from castplan.programs.program import OpFailure
from castplan.search.headroom import as_if_unseen, error_to_expect, least_headroom
from castplan.search.judge import Judge, Verdict
from castplan.search.observe import BatchFacts
from castplan.search.sites import Sites
from castplan.search.solving import Choice

_SEARCH_BATCHES, _SEARCH_FLOPS = 4, 1e11
_MOST_FOR_SPREAD = 32
# Real kernels can exceed emulation by 15%, so emulation settles the matter only below this share of the tolerance.
_CLEAR = 0.75
_FAR_WITHIN = 0.2  # Other batches are not worth emulating for a trial that uses less of the tolerance.
# Real streams are longer than the samples, so their worst step is worse, and most so in low arithmetic.
_SHARE_FOR_LOW_STEPS, _SHARE_FOR_STEPS = 0.5, 0.75


class PlanTrials:
    """Implements `Trials`. Its errors are those above the floor, raised to the power at which they add up."""

    def __init__(self, sites: Sites, judge: Judge, progress: Progress) -> None:
        self._sites, self._judge, self._progress = sites, judge, progress
        policy, facts = sites.planner.policy, judge.observed.facts
        self.tolerance, self._power = policy.tolerance, power_of(policy.metric)
        self.advance: Callable[[], None] = lambda: None
        self.verdict = Verdict((), frozenset())  # The verdict on the last choice to be checked.
        self.usable = 1.0  # The share of the tolerance that the samples may use, if a choice has missed for that alone.
        self.flipped: set[str] = set()  # The discrete outputs that some trial changed.
        self._emulate, self._broken = judge.slow_kernels, dict[int, Reason]()
        held_out = max(1, len(facts) // 4) if len(facts) >= 3 else 0
        by_extremes = sorted(range(len(facts)), key=lambda number: -facts[number].records)
        self._is_pooled = policy.metric == "top1"  # Moved rows are rare, so a few batches say nothing of their share.
        wanted = len(facts) if self._is_pooled else _batches_for_a_trial(facts[by_extremes[0]])
        self.batches = by_extremes[: min(wanted, len(facts) - held_out)]
        self.unseen: Sequence[int] = range(len(facts))  # The batches that no integers were calibrated on.
        if sites.family.integers:
            self.unseen = judge.observed.calibration.unseen
            seen = [number for number in by_extremes if number not in self.unseen]
            self.batches = seen[: len(self.batches)] or self.batches
        self._worst = self.batches[0]
        self.floor = 0.0  # The error that no choice can remove.
        if sites.planner.forced:
            self.floor = overall(self._run(lambda: self.plan((0,) * len(sites.ops)), self.batches))

    @property
    def limit(self) -> float:
        return math.inf if self.tolerance is None else self.tolerance

    @property
    def first_aim(self) -> float:
        """Integers nearly always use up the tolerance, so their search leaves from the start what new data needs."""
        if not self._sites.family.integers or self._is_pooled or self.floor:
            return self.limit
        return self.limit / least_headroom(len(self._judge.observed.batches), self._sites.planner.policy.metric)

    def plan(self, choice: Choice, reasons: Mapping[int, Reason] | None = None) -> Plan:
        return self._sites.plan(choice, reasons or {}, self._broken).with_tolerance(self.tolerance)

    def additive(self, error: float) -> float:
        return max(error**self._power - self.floor**self._power, 0.0) if error < math.inf else error

    def plain(self, additive: float) -> float:
        return (additive + self.floor**self._power) ** (1 / self._power)

    def error(self, choice: Choice) -> float:
        comparisons = self._run(lambda: self.plan(choice), self.batches)
        self._worst = max(zip(self.batches, comparisons, strict=True), key=lambda pair: pair[1].error)[0]
        return self.additive(overall(comparisons))

    def error_of_parts(self, choice: Choice) -> float:
        batches = self.batches if self._is_pooled else [self._worst]
        return self.additive(overall(self._run(lambda: self._sites.plan_of_parts(choice, self._broken), batches)))

    def excess(self, choice: Choice) -> float:
        count = len(self._judge.observed.batches)
        # Emulation finds most misses, with no file to write.
        may_miss = any(choice) and self.limit < math.inf
        if self._judge.has_dear_runs and may_miss and self.plain(self.error(choice)) > _FAR_WITHIN * self.limit:
            numbers = sorted({*self.batches, *range(min(count, _MOST_FOR_SPREAD))})
            emulated = dict(zip(numbers, self._run(lambda: self.plan(choice), numbers), strict=True))
            if (excess := self.excess_with(choice, emulated)) > 1:
                self._add_worst(emulated)
                return excess
        while True:
            try:
                self.verdict = verify(self.plan(choice), self._judge, self._progress, all_real=not self._emulate)
                break
            except OpFailure as failure:
                self._note_broken(failure)
        log.info("%r has error %s on all the batches.", self.plan(choice), figure(self.verdict.error))
        if (excess := self.excess_with(choice, comparisons := dict(enumerate(self.verdict.comparisons)))) > 1:
            is_seen = self._add_worst(comparisons)
            # Real kernels have missed where emulation passed, so they take its place if they are quick enough.
            self._emulate &= not (
                is_seen and self.verdict.error > self.limit and self._judge.can_search_on_real_kernels
            )
        return excess

    def excess_with(self, choice: Choice, by_batch: Mapping[int, Comparison]) -> float:
        """Headroom is asked only for the part of the error that a choice can change."""
        error = overall(comparisons := list(by_batch.values()))
        if not any(choice) or error == math.inf or self.limit == math.inf:
            return math.inf if error > self.limit else 0.0
        own = max(error - self.floor, 0.0)
        on_new_data = error_to_expect(as_if_unseen(by_batch, self.unseen), self._sites.planner.policy.metric)
        expected = error + (on_new_data - error) * (own / error if error else 1)
        if any(comparison.steps for comparison in comparisons) and not self._sites.planner.forced:
            is_low = any(op.dtype != FP32 for op in map(self.plan(choice).ops.__getitem__, self._sites.family.costs))
            expected = max(expected, error / (_SHARE_FOR_LOW_STEPS if is_low else _SHARE_FOR_STEPS))
        if expected <= self.limit:
            return 0.0
        self.usable = error / expected if error <= self.limit else self.usable
        return self.additive(expected) / allowed if (allowed := self.additive(self.limit)) else math.inf

    def _add_worst(self, comparisons: Mapping[int, Comparison]) -> bool:
        """A batch that misses the tolerance joins the trials. Gives whether the worst one was among them already."""
        worst = max(comparisons, key=lambda number: comparisons[number].error)
        if is_seen := worst in self.batches:
            return is_seen
        self.batches += [worst] if comparisons[worst].error > self.limit else []
        return False

    def _run(self, build: Callable[[], Plan], batches: Collection[int]) -> list[Comparison]:
        self.advance()
        while True:
            try:
                comparisons = self._judge.trial(plan := build(), batches, self._emulate)
                break
            except OpFailure as failure:
                self._note_broken(failure)
        log.info("A trial of %r has error %s.", plan, figure(overall(comparisons)))
        outputs = (output for comparison in comparisons for output in comparison.outputs)
        self.flipped |= {output.name for output in outputs if output.discrete and output.error}
        return comparisons

    def _note_broken(self, failure: OpFailure) -> None:
        """Keeps an op in FP32 if its low kernel is missing or refuses these arguments."""
        planner = self._sites.planner
        if failure.op is None or failure.op in self._broken:
            raise CastplanError(
                f"The converted graph fails at {failure.source} ({failure}). Name the layers around "
                "that line in keep_fp32."
            ) from failure.__cause__
        if failure.op in planner.forced:
            raise CastplanError(
                f"force_low selects {planner.graph.ops[failure.op]}, which fails in "
                f"{planner.policy.dtype} ({failure}). Narrow the selector."
            ) from failure.__cause__
        caught("%s stays FP32.", planner.graph.ops[failure.op])
        self._broken[failure.op] = Reason("no-kernel", f"fails in {planner.policy.dtype} ({failure})")


def _batches_for_a_trial(batch: BatchFacts) -> int:
    """One call with much work has so many roundings that further batches tell little more."""
    return min(max(round(_SEARCH_FLOPS * batch.calls / max(batch.flops, 1)), 1), _SEARCH_BATCHES)


def verify(plan: Plan, judge: Judge, progress: Progress, all_real: bool = False) -> Verdict:
    """Slow real kernels are worth their time only where emulation leaves doubt."""

    def checked(real: Collection[int]) -> Verdict:
        with progress.stage("verifying", len(judge.observed.batches)) as advance:
            return judge.verdict(plan, advance, real)

    verdict = checked(range(len(judge.observed.batches)) if all_real else judge.affordable(quickly=True))
    has_discrete = any(output.discrete for comparison in verdict.comparisons for output in comparison.outputs)
    is_close = has_discrete or verdict.error > _CLEAR * plan.policy.limit
    if is_close and verdict.error <= plan.policy.limit and not verdict.real.issuperset(judge.affordable()):
        return checked(judge.affordable())
    return verdict
