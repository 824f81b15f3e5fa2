"""From a backend's families to the plan that wins: each is searched, and then they race FP32 and the stock options."""

import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from castplan.base.errors import CastplanError, ToleranceError, figure
from castplan.base.log import caught, log
from castplan.base.sizes import size
from castplan.core.plan import Plan
from castplan.core.policy import Policy
from castplan.core.precisions import FP32
from castplan.programs.program import OpFailure
from castplan.search.backend import FP32_NAME, TORCH_NAME, Backend, Tuned
from castplan.search.family import FamilySearch, out_of_reach
from castplan.search.frontier import Point, unbeaten
from castplan.search.headroom import error_to_expect
from castplan.search.integers import Influence
from castplan.search.judge import Verdict
from castplan.search.sensitivity import sensitivity_of
from castplan.search.sites import Family, Rounding, Sensitivity
from castplan.search.trials import verify
from castplan.worker.process import RunError
from castplan.worker.session import UnsupportedFileError

GAIN = 1.03  # A less exact plan of the same size must be this many times as fast as the one in hand.
_SMALLER = 0.9  # A plan that has this share of another's bytes or less wins a near-tie with it.
_INTEGERS_MAY_LOSE = 0.98  # Integers run other code than floats do, so a loss of speed is no noise.
_INTEGERS_MUST_GAIN = 1.05  # Integers must beat 16-bit arithmetic by this much, since it has far less error.
_SAME_KERNELS = 0.02  # The order of a sum changes an error by less.
_SAME_ERROR = 1.1  # Kernels for one precision differ by less.
_OUT_OF_THE_RACE = (ToleranceError, UnsupportedFileError, RunError, OpFailure)


@dataclass
class _Field:
    """The verified plans, from the most exact to the least."""

    plans: dict[str, Tuned] = field(default_factory=dict)
    sources: dict[str, FamilySearch] = field(default_factory=dict)  # The search that found each.
    notes: list[str] = field(default_factory=list)  # Why others are out.


class Tuner:
    """Finds the best plan for a tolerance and a size, and keeps its measurements for the next ones."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._has_race = backend, backend.has_race
        self._searches: list[FamilySearch] = []
        self._times: dict[Hashable, Mapping[str, float]] = {}

    @staticmethod
    def steps(policy: Policy) -> int:
        """How many steps `tune` shows in its progress."""
        return 3 if policy.goal.is_timed else 2

    def tune(self, tolerance: float | None, most_size: float = math.inf) -> Tuned:
        backend, found = self._backend, _Field()
        is_for_size = tolerance is None and most_size < math.inf
        is_raced = self._has_race and not (is_for_size and self._is_fp32_too_dear(most_size))
        with backend.running():
            with backend.bench.progress.stage("Measuring each op"):
                if is_raced and backend.twin_of_fp32 is None:
                    found.plans[FP32_NAME] = self._fp32(tolerance)
                next(self._each_search(), None)
            with backend.bench.progress.stage("Searching and verifying"):
                self._enter_candidates(found, tolerance, most_size)
                if is_raced and found.plans.keys().isdisjoint((FP32_NAME, backend.twin_of_fp32)):
                    found.plans = {FP32_NAME: self._fp32(tolerance)} | found.plans
                fitting = {
                    name: tuned for name, tuned in found.plans.items() if self._backend.size_of(tuned.plan) <= most_size
                }
                if not fitting:
                    raise self._too_small(tolerance, most_size)
            seconds = self._raced(found.plans, fitting) if is_raced else {}
            if is_for_size:
                chosen = min(fitting, key=lambda name: fitting[name].verdict.error)
            else:
                chosen = self._winner(fitting, seconds) if seconds else next(iter(fitting))
            log.info("One call takes %s, so %s is chosen.", seconds, chosen)
            return self._reported(found, chosen, seconds)

    def _is_fp32_too_dear(self, most_size: float) -> bool:
        """Whether FP32 cannot win, and timing it would take a second export of a decoder."""
        backend = self._backend
        is_exported_decoder = backend.judge.has_dear_runs and bool(backend.program.graph.cache)
        return is_exported_decoder and backend.size_of(backend.fp32_plan) > most_size

    def _reported(self, found: _Field, chosen: str, seconds: Mapping[str, float]) -> Tuned:
        backend, tuned, notes = self._backend, found.plans[chosen], found.notes
        baseline = FP32_NAME if FP32_NAME in found.plans else str(backend.twin_of_fp32)
        backend.keep_only([found.plans[name].plan for name in (baseline, chosen) if name in found.plans])
        speedups = {name: seconds[baseline] / seconds[name] for name in found.plans if seconds and name != FP32_NAME}
        if seconds and baseline != FP32_NAME:
            notes.append(f"FP32's time is taken from a file that runs the same kernels: {baseline}.")
        if chosen == FP32_NAME and speedups:
            notes.append("No plan within the tolerance was faster than FP32 as a whole.")
        elif chosen == FP32_NAME and not notes and not tuned.plan.lowers_anything:
            notes.append(backend.why_no_gain())
        was_run = len(seconds) > 1 and not backend.policy.cpu  # Otherwise they are no times of this machine.
        timing = backend.timing(tuned.plan, seconds[chosen]) if was_run else None
        if backend.policy.goal.is_timed and not seconds and not backend.policy.cpu:
            with backend.bench.progress.stage("Timing the result"):
                timing = backend.timing(tuned.plan, backend.seconds({chosen: tuned.plan}, is_second_look=False)[chosen])
        return replace(
            backend.as_reported(tuned),
            notes=(*tuned.notes, *backend.notes, *notes),
            frontier=self._frontier(tuned, chosen, found.sources, speedups if seconds else None),
            speedups=speedups,
            chosen=chosen if seconds else None,
            timing=timing,
            fp32_timing=backend.timing(found.plans[baseline].plan, seconds[baseline]) if was_run else None,
            converted=backend.converted(tuned.plan),
            runtime=backend.runtime,
            speedup_over_torch=seconds[TORCH_NAME] / seconds[chosen] if TORCH_NAME in seconds else None,
        )

    def _each_search(self) -> Iterator[FamilySearch]:
        """A family is asked for only when those before it are searched, since their files can tell what is worth it."""
        yield from tuple(self._searches)
        for family in self._families:
            self._searches.append(FamilySearch(family, self._backend, self._sensitivity))
            yield self._searches[-1]

    @cached_property
    def _families(self) -> Iterator[Family]:
        return iter(self._backend.families())

    @cached_property
    def _sensitivity(self) -> Sensitivity | None:
        observed = self._backend.judge.observed
        extreme = max(range(len(observed.facts)), key=lambda number: observed.facts[number].records)
        asked = self._backend.bench.metric, extreme, bool(self._backend.integer_dtypes)
        measure = partial(sensitivity_of, observed, *asked)
        return observed.journal.recalled(asked, measure, Sensitivity, Rounding, Influence)

    def _fp32(self, tolerance: float | None) -> Tuned:
        """What every other plan must beat in the race."""
        plan = self._backend.fp32_plan.with_tolerance(tolerance)
        verdict = verify(plan, self._backend.judge, self._backend.bench.progress)
        if verdict.error > plan.policy.limit:
            raise out_of_reach(self._backend, verdict.error, plan.policy.limit)
        return Tuned(plan, verdict, held_out=())

    def _enter_candidates(self, found: _Field, tolerance: float | None, most_size: float) -> None:
        backend = self._backend
        for search in self._each_search():
            if search.family.is_for_size_alone and most_size == math.inf:
                found.notes.append(
                    f"No layer is faster with {search.family.name} here. They are used to meet a max_size."
                )
                continue
            with self._unless_it_fails(search.family.name, found):
                if tuned := search.within(tolerance, most_size):
                    self._enter(found, search, tuned)
            backend.keep_only([tuned.plan for tuned in found.plans.values()])
        for name, plan in backend.stock_plans().items():
            with self._unless_it_fails(name, found):
                found.plans[name] = self._checked(plan.with_tolerance(tolerance))

    def _enter(self, found: _Field, search: FamilySearch, tuned: Tuned) -> None:
        if self._has_race and search.is_thwarted(tuned.plan):
            found.notes.append(f"No op holds the tolerance with {search.family.name}.")
        known = {self._backend.fp32_plan.digest} if self._has_race else set()
        for name, plan in self._backend.entrants(search.family, tuned.plan).items():
            if plan.digest not in known.union(other.plan.digest for other in found.plans.values()):
                with self._unless_it_fails(name, found):
                    found.plans[name] = self._with_other_kernels(plan, tuned, search)
                    found.sources[name] = search

    @contextmanager
    def _unless_it_fails(self, name: str, found: _Field) -> Iterator[None]:
        """With no race there is no other candidate, so a failure is the user's to see."""
        try:
            yield
        except _OUT_OF_THE_RACE as error:
            if not self._has_race:
                raise
            caught("The candidate with %s is out.", name)
            found.notes.append(f"The candidate with {name} is not used. {error}")

    def _checked(self, plan: Plan) -> Tuned:
        """A plan that no search shaped. It must hold in torch too, since the result's module follows it there."""
        judge, limit = self._backend.judge, plan.policy.limit
        if (emulated := judge.verdict(plan, lambda: None, ()).error) > limit:
            raise ToleranceError(f"Its error is {figure(emulated)} in torch.")
        verdict = verify(plan, judge, self._backend.bench.progress)
        if error_to_expect(verdict.comparisons, plan.policy.metric) > limit:
            raise _without_room(verdict)
        return Tuned(plan, verdict, held_out=tuple(range(len(verdict.comparisons))))

    def _with_other_kernels(self, plan: Plan, like: Tuned, search: FamilySearch) -> Tuned:
        """A plan that rounds in torch as a verified one does. The worst batch shows if its kernels give the same."""
        if plan.digest == like.plan.digest:
            return like
        judge, known = self._backend.judge, like.verdict.comparisons
        worst = max(like.verdict.real, key=lambda number: known[number].error, default=0)
        error = judge.trial(plan, [worst], emulate=False)[0].error
        if plan.cache == like.plan.cache and math.isclose(error, known[worst].error, rel_tol=_SAME_KERNELS):
            return replace(like, plan=plan)
        verdict = verify(plan, judge, self._backend.bench.progress)
        if not search.has_room_for(verdict):
            raise _without_room(verdict)
        return replace(like, plan=plan, verdict=verdict)

    def _raced(self, found: Mapping[str, Tuned], fitting: Mapping[str, Tuned]) -> Mapping[str, float]:
        plans = {name: tuned.plan for name, tuned in found.items()}
        key = tuple((name, plan.digest) for name, plan in plans.items())
        with self._backend.bench.progress.stage("Timing the candidates"):
            if key not in self._times:
                self._times[key] = self._backend.seconds(plans, is_second_look=False)
                if len(fitting) > 1 and self._winner(fitting, self._times[key]) == FP32_NAME:
                    # A slow spell of the machine should not double the size of the file.
                    self._times[key] = self._backend.seconds(plans, is_second_look=True)
        return self._times[key]

    def _winner(self, found: Mapping[str, Tuned], seconds: Mapping[str, float]) -> str:
        """The fastest, unless one that is clearly smaller, or else more exact, is nearly as fast."""
        in_floats = [name for name, tuned in found.items() if not tuned.plan.integer_dtypes]
        rivals = (seconds[name] for name in in_floats if self._computes_low(found[name].plan))
        to_beat = min(rivals, default=math.inf) / _INTEGERS_MUST_GAIN
        found = {name: tuned for name, tuned in found.items() if name in in_floats or seconds[name] <= to_beat}
        fastest = min(seconds[name] for name in found)
        may_lose = self._backend.policy.goal.smaller_may_lose
        shares = {name: _INTEGERS_MAY_LOSE if tuned.plan.integer_dtypes else may_lose for name, tuned in found.items()}
        tied = [name for name in found if fastest >= shares[name] * seconds[name]]
        smallest = min(self._backend.size_of(found[name].plan) for name in tied)
        tied = [name for name in tied if _SMALLER * self._backend.size_of(found[name].plan) <= smallest]
        chosen = tied[0]
        for name in tied:
            is_as_exact = chosen != FP32_NAME and found[name].verdict.error <= _SAME_ERROR * found[chosen].verdict.error
            if seconds[chosen] > (1 if is_as_exact else GAIN) * seconds[name]:
                chosen = name
        return chosen

    def _computes_low(self, plan: Plan) -> bool:
        pairs = zip(self._backend.program.graph.ops, plan.ops, strict=True)
        return any(op.rule.is_heavy and decision.dtype != FP32 for op, decision in pairs)

    def _frontier(
        self, tuned: Tuned, chosen: str, sources: Mapping[str, FamilySearch], speedups: Mapping[str, float] | None
    ) -> tuple[Point, ...]:
        def speedup_of(search: FamilySearch) -> float | None:
            own = (speedup for name, speedup in (speedups or {}).items() if sources.get(name) is search)
            return None if speedups is None else max(own, default=1.0)

        speedup = None if speedups is None else speedups.get(chosen, 1.0)
        points = (
            point
            for search in self._searches
            for point in search.points(speedup_of(search), has_won=sources.get(chosen) is search)
        )
        return unbeaten(
            Point(tuned.verdict.error, speedup, self._backend.size_of(tuned.plan), is_verified=True), points
        )

    def _too_small(self, tolerance: float | None, most_size: float) -> CastplanError:
        program = self._backend.program
        floor = min((search.smallest(None) for search in self._searches), default=program.weight_bytes(None))
        if floor > most_size:
            problem = f"No plan's weights fit in {size(most_size)}: the smallest take {size(floor)}"
            if tolerance is None:
                return CastplanError(f"{problem}. Raise max_size.")
            within = min((search.smallest(tolerance) for search in self._searches), default=floor)
            return ToleranceError(f"{problem}, and the smallest within the tolerance {size(within)}. Raise max_size.")
        within = min(search.smallest(tolerance) for search in self._searches)
        fitting = filter(None, (search.within(None, most_size) for search in self._searches))
        error = min((tuned.verdict.error for tuned in fitting), default=math.inf)
        return ToleranceError(
            f"No plan within the tolerance fits in {size(most_size)}. The smallest within it takes {size(within)}, "
            f"and the least error at that size is {figure(error)}. Raise max_size or the tolerance, or pass "
            "tolerance=None for that least error."
        )


def _without_room(verdict: Verdict) -> ToleranceError:
    return ToleranceError(f"Its error is {figure(verdict.error)}, which leaves no room for new data.")
