"""One family's search, from the measurements of its parts to a plan that is verified and has its reasons."""

import math

from castplan.base.errors import ToleranceError, figure
from castplan.core.plan import Plan
from castplan.core.ranges import Reason
from castplan.search.backend import Backend, Tuned
from castplan.search.frontier import Point
from castplan.search.judge import Verdict
from castplan.search.observe import Observed
from castplan.search.searching import Search
from castplan.search.sites import MEASURED, Family, Sensitivity, Sites
from castplan.search.solving import Choice, cost_of, frontier, least, size_of, solve, total
from castplan.search.trials import PlanTrials

_NOMINAL_SECONDS = 60  # Roughly what the trials of an effort of 1 take on two cores.
_FEWEST_TRIALS, _MOST_TRIALS = 32, 2000
_LITTLE = 0.5  # Less of the tolerance than this leaves pins that need explaining.
_POINTS = 8  # The number of points on each family's frontier.
_SIZE_ROUNDS = 4  # The sizes of the sites leave out folding and padding, so a plan may need a second try to fit.


class FamilySearch:
    """Searches one family, and keeps what it has measured for any later tolerance or size."""

    def __init__(self, family: Family, backend: Backend, sensitivity: Sensitivity | None) -> None:
        self.family, self._backend, self._sites = family, backend, Sites(family)
        self._observed, self._is_measured = backend.judge.observed, sensitivity is not None
        self._trials = PlanTrials(self._sites, backend.judge, backend.bench.progress)
        budget = _number_of_trials(self._observed, backend.effort)
        self._search = Search(
            self._sites.options(sensitivity), self._trials, budget, self._is_measured, bool(family.integers)
        )
        self._choice = self._search.careful  # The last one that was found.

    def within(self, tolerance: float | None, most_size: float = math.inf) -> Tuned | None:
        """None if nothing within the tolerance is small enough. With a size and no tolerance, the most exact plan."""
        self._trials.usable = 1.0
        self._trials.tolerance, room = tolerance, most_size - self._bytes_outside_sites()
        if self._trials.floor > self._trials.limit:
            raise self._out_of_reach(self._trials.floor)
        with self._backend.bench.progress.stage(f"trials of {self.family.name}") as self._trials.advance:
            for _ in range(_SIZE_ROUNDS):
                if (choice := self._found(room)) is None:
                    return None
                if most_size == math.inf or (excess := self._bytes(choice) - most_size) <= 0:
                    if tolerance is None:  # No check has run it yet.
                        self._trials.excess(choice)
                        self._search.calibrate(choice, self._trials.additive(self._trials.verdict.error))
                    self._choice = choice
                    return self._tuned(choice)
                room = total(self._search.sites, choice, size_of) - excess
        return None

    def is_thwarted(self, plan: Plan) -> bool:
        """Whether the tolerance left nothing of what the family has to gain."""
        return not plan.lowers_anything and self._trials.plan(self._search.boldest).lowers_anything

    def has_room_for(self, verdict: Verdict) -> bool:
        """Whether the last plan that was found would have passed with these errors."""
        return self._trials.excess_with(self._choice, dict(enumerate(verdict.comparisons))) <= 1

    def smallest(self, tolerance: float | None) -> int:
        """The least size that the measurements allow within the tolerance."""
        sites = self._search.sites
        if tolerance is None:
            return self._bytes(least(sites, size_of))
        self.within(tolerance)
        choice = solve(sites, self._search.predicted(self._choice), goal=size_of) or self._choice
        return min(self._bytes(choice), self._bytes(self._choice))

    def points(self, speedup: float | None, has_won: bool) -> list[Point]:
        """`speedup` is what the last plan that was found had in the race, to which the others' are scaled."""
        sites, hull = self._search.sites, frontier(self._search.sites)
        most, fewest = (total(sites, choice, cost_of) for choice in (hull[0], hull[-1]))
        by_cost = {}
        for choice in reversed(hull):
            by_cost[math.ceil(_POINTS * (most - total(sites, choice, cost_of)) / (most - fewest or 1))] = choice
        outside = self._bytes_outside_sites()
        return [
            Point(
                self._trials.plain(self._search.predicted(choice)),
                None if speedup is None else self._speedup(choice, speedup),
                outside + int(total(sites, choice, size_of)),
            )
            for choice in (*by_cost.values(), hull[-1])
            if not self._search.is_hopeless(choice) and not (has_won and choice == self._choice)
        ]

    def _found(self, room: float) -> Choice | None:
        search, trials = self._search, self._trials
        if trials.tolerance is None:
            return search.boldest if room == math.inf else search.most_exact(room)
        choice = search.find(trials.additive(trials.first_aim), room, self._backend.checks)
        if choice is None and room == math.inf:
            raise self._out_of_reach(trials.verdict.error)
        return choice

    def _tuned(self, choice: Choice) -> Tuned:
        trials, notes = self._trials, []
        if trials.flipped and choice != self._search.boldest:
            notes.append(
                f"Discrete outputs forced pins: {', '.join(sorted(trials.flipped))} must equal FP32's exactly. If "
                'near-ties may flip, use metric="detections" for boxes, return the scores and use metric="top1" or '
                '"logits" for classes, or pass a metric function that allows them.'
            )
        if trials.usable < _LITTLE and choice != self._search.boldest:
            notes.append(
                f"The samples may use only {_share(trials.usable)} of the tolerance, so that new inputs hold it too. "
                "More samples, or larger batches, need less room."
            )
        if self.family.integers and len(self._observed.batches) == 1:
            notes.append(
                "One batch cannot both shape integers and judge them, so they are plainly rounded. Give several."
            )
        held_out = tuple(number for number in trials.unseen if number not in trials.batches)
        predicted = self._search.first_predictions.get(choice) if self._is_measured else None
        plan = trials.plan(choice, self._reasons(choice))
        return Tuned(plan, trials.verdict, held_out, tuple(notes), predicted and trials.plain(predicted))

    def _reasons(self, choice: Choice) -> dict[int, Reason]:
        sites, trials, reasons = self._search.sites, self._trials, {}
        whole, what = total(sites, choice, cost_of), "time" if self._backend.policy.goal.is_timed else "bytes"
        for site, (options, own, boldest) in enumerate(zip(sites, choice, self._search.boldest, strict=True)):
            if own == boldest:
                continue
            error = trials.plain(self._search.error_of((site, boldest)))
            saving = (options[own].cost - options[boldest].cost) / (whole or 1)
            if error == math.inf:
                harm = "make an output non-finite, or change a discrete one,"
            elif 0 < trials.limit < math.inf:
                harm = f"use {_share(error / trials.limit)} of the tolerance"
            else:
                harm = f"add an error of {figure(error)}"
            reasons[site] = Reason(
                MEASURED, f"{options[boldest].name} would {harm} to save {_share(saving)} of the {what}"
            )
        return reasons

    def _speedup(self, choice: Choice, measured: float) -> float:
        exact, raced, own = map(self._sites.seconds, (self._search.careful, self._choice, choice))
        if not exact - raced > 0.01 * exact:  # The ops' times show no gain, so what the race found goes by the bytes.
            sizes = (
                total(self._search.sites, candidate, size_of)
                for candidate in (self._search.careful, self._choice, choice)
            )
            whole, least_bytes, own_bytes = sizes
            share = min((whole - own_bytes) / (whole - least_bytes), 1) if whole > least_bytes else 0
            return (1 + (measured - 1) * share) * (raced / own if own else 1.0)
        return 1 / max(1 - (1 - 1 / measured) * (exact - own) / (exact - raced), own / exact / 2)

    def _bytes(self, choice: Choice) -> int:
        return self._backend.size_of(self._trials.plan(choice))

    def _bytes_outside_sites(self) -> int:
        in_sites = total(self._search.sites, self._search.careful, size_of)
        return self._observed.program.weight_bytes(None) - int(in_sites)

    def _out_of_reach(self, floor: float) -> ToleranceError:
        return out_of_reach(self._backend, floor, self._trials.limit)


def out_of_reach(backend: Backend, floor: float, limit: float) -> ToleranceError:
    policy, reached = backend.policy, f"{figure(floor)}, above the tolerance {figure(limit)}"
    if policy.force_low:
        return ToleranceError(
            f"force_low ({', '.join(policy.force_low)}) puts the tolerance out of reach: with every other op in "
            f"FP32 the error is {reached}. Narrow force_low, or raise the tolerance."
        )
    whose = f"the {policy.goal.format} file's error" if policy.goal.format else "the error"
    return ToleranceError(
        f"With every op in FP32 {whose} is still {reached}. Check that the metric gives 0 for equal outputs and that "
        "the model is deterministic, or raise the tolerance."
    )


def _share(share: float) -> str:
    return "under 1%" if share < 0.01 else f"{share:,.0%}"


def _number_of_trials(observed: Observed, effort: float) -> int:
    """Rough costs for the FLOPs, the casts and each op's Python work give the number, so that it needs no clock."""
    batch, ops = observed.facts[observed.typical()[0]], len(observed.program.graph.ops)
    weights = sum(observed.profile.weights.values())
    seconds = batch.flops / 1e11 + (batch.elements + weights * batch.calls) / 2e9 + ops * (1e-4 * batch.calls + 3e-4)
    return int(min(max(_NOMINAL_SECONDS * effort / max(seconds, 1e-6), _FEWEST_TRIALS), _MOST_TRIALS))
