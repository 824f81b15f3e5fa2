"""The search: predict each option's error, solve, run the whole, and learn from the difference.

It knows nothing of models. Its errors are those that add up over the sites, which for most metrics means squares.
"""

import heapq
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from castplan.search.solving import Choice, Measurements, Option, cost_of, error_of, least, size_of, solve, total

_MOST_TRIES = 12  # The whole choices that are tried for one aim. Nearly all searches end within four.
_MOST_RETRIES = 2  # The further tries after a choice has passed, to use the room that it left.
_NEAR_ENOUGH = 0.7  # A choice that uses this share of the aim is not worth another try.
_STEP_BACK = 0.9  # A choice that missed only just must not be followed by one that does too.
_BELOW_A_MISS = 0.85
_RETREAT = 0.5  # Small steps back may all miss, and after this one there is only the choice that gains nothing.
_BLIND = 9  # An error this many times its prediction has a cause that the measurements do not show.
_WORTH_SPLITTING = 0.1  # The share of the aim above which a group is searched for its culprits.
_HOPELESS = 1e4  # What an infinite error counts as, in aims.
_MOST_RELIEF = 4  # One run may lower the predictions by this factor. Its errors may have cancelled by luck.
_AS_EXACT = 1.03  # No measurement can tell errors apart that are this near.
_FAINT = 1e-30  # The scale of a guess before any trial. It is not zero, so that an aim of zero lowers nothing.

Part = tuple[int, int]  # A site, and the number of one of its options.


class Trials(Protocol):
    """How a choice is run."""

    def error(self, choice: Choice) -> float:
        """A quick run, on a few samples."""

    def error_of_parts(self, choice: Choice) -> float:
        """The same for a choice in which most sites are exact, and that is not meant to be used."""

    def excess(self, choice: Choice) -> float:
        """The final check: the ratio of the error to what is allowed. A miss may make `error` stricter from then on."""


class Search:
    def __init__(
        self, sites: Measurements, trials: Trials, budget: int, is_measured: bool = False, is_coarse: bool = False
    ) -> None:
        """Unless `is_measured`, the errors are only proportions, and up to `budget` trials find the real ones.

        `is_coarse` is for options that are dear to try, and whose errors within a site keep their proportions.
        """
        self._trials, self._budget, self._is_coarse = trials, budget, is_coarse
        self._guesses = [[option.error for option in options] for options in sites]
        scale = 1 if is_measured else _FAINT
        self.sites = [[option._replace(error=option.error * scale) for option in options] for options in sites]
        parts = {(site, number) for site, options in enumerate(sites) for number in range(1, len(options))}
        self._unmeasured = set() if is_measured else parts
        self._is_calibrated = not is_measured
        self._hopeless: set[Part] = set()
        self._last_miss: tuple[Choice, float] | None = None
        self.first_predictions: dict[Choice, float] = {}  # Each was made before its choice had been run.
        self.careful: Choice = (0,) * len(sites)
        self.boldest = least(sites, cost_of)

    def predicted(self, choice: Choice) -> float:
        return total(self.sites, choice, error_of)

    def error_of(self, part: Part) -> float:
        return math.inf if part in self._hopeless else self.sites[part[0]][part[1]].error

    def is_hopeless(self, choice: Choice) -> bool:
        """Whether one of its options alone gave an infinite error."""
        return not self._hopeless.isdisjoint(enumerate(choice))

    def find(self, aim: float, most_size: float = math.inf, checks: int = 6) -> Choice | None:
        """The cheapest choice that passes the final check, or None if none does in that many checks."""
        for check in range(checks):
            choice = self._within(_aim_at(check, checks, aim), most_size)
            if choice is None or (excess := self._trials.excess(choice)) <= 1:
                return choice
            if not any(choice):
                return None
            # A miss on a sample that now joins the trials shows there. Any other tells how far the trials fall short.
            error = self._trials.error(choice)
            aim = aim if error > aim else _STEP_BACK * error / min(excess, _HOPELESS ** (1 / 2))
        return None

    def most_exact(self, most_size: float) -> Choice | None:
        """The cheapest that fits with about the least error.

        If the errors are guesses, trials first find where the smallest's comes from.
        """
        if self._unmeasured:
            error = self._trials.error(smallest := least(self.sites, size_of))
            self._learn(smallest, error, error / 2 if error < math.inf else 1)
        best = solve(self.sites, most_size=most_size, goal=error_of)
        return best and (solve(self.sites, _AS_EXACT * self.predicted(best), most_size) or best)

    def calibrate(self, choice: Choice, error: float) -> None:
        """Makes the prediction for this choice true."""
        if error < math.inf:
            self._learn(choice, error, math.inf)

    def _within(self, aim: float, most_size: float) -> Choice | None:
        passed: list[Choice] = []
        tried: set[Choice] = set()
        is_new = not (self._is_calibrated or self._is_coarse) or total(self.sites, self.boldest, error_of) <= aim
        choice = solve(self.sites, math.inf if is_new and aim else aim, most_size)
        for _ in range(_MOST_TRIES):
            if choice is None or choice in tried or len(passed) > _MOST_RETRIES:
                break
            tried.add(choice)
            error = self._trials.error(choice) if any(choice) else 0.0
            self._learn(choice, error, aim)
            if error <= aim:
                passed.append(choice)
                if error >= _NEAR_ENOUGH * aim:
                    break
            # What has missed is not tried again, whatever the predictions now say of it.
            missed = (self.predicted(miss) for miss in tried.difference(passed))
            choice = solve(
                self.sites,
                min(
                    [aim if error <= aim else _STEP_BACK * aim, *(_BELOW_A_MISS * prediction for prediction in missed)]
                ),
                most_size,
            )
        fitting = (choice for choice in (*passed, self.careful) if total(self.sites, choice, size_of) <= most_size)
        return min(fitting, key=lambda choice: total(self.sites, choice, cost_of), default=None)

    def _learn(self, choice: Choice, error: float, aim: float) -> None:
        parts = [(site, number) for site, number in enumerate(choice) if number]
        predicted = self.predicted(choice)
        self.first_predictions.setdefault(choice, predicted)
        is_blind = error == math.inf or not predicted or (self._is_calibrated and error > _BLIND * predicted)
        unknown = [part for part in parts if part in self._unmeasured] or (parts if error > aim and is_blind else [])
        known = predicted - sum(self.sites[site][number].error for site, number in unknown)
        if unknown and error > known:
            self._share_out(unknown, error - known, aim if error > aim else math.inf)
            if 0 < self.predicted(choice) <= aim < error < math.inf:  # Together they do more harm than apart.
                self._scale(error / self.predicted(choice))
        elif self._last_miss and 0 < _BLIND * error < predicted:  # That miss came from a few sites, and not from all.
            miss, self._last_miss = self._last_miss, None
            self._scale(error / predicted)
            self._learn(*miss, aim)
        elif predicted and 0 < error < math.inf:
            self._scale(max(error / predicted, 1 / _MOST_RELIEF if self._is_calibrated else 0))
            self._last_miss = (choice, error) if error > aim else self._last_miss
        self._is_calibrated = self._is_calibrated or bool(parts)

    def _scale(self, ratio: float) -> None:
        self.sites = [[option._replace(error=option.error * ratio) for option in row] for row in self.sites]

    def _share_out(self, parts: Sequence[Part], error: float, aim: float) -> None:
        """Halves the group that has the most error, again and again, since a few sites usually cause most of it."""
        unit = aim if 0 < aim < math.inf else 1
        groups = [(-error, list(parts))]
        while groups:
            negated, group = heapq.heappop(groups)
            if len(group) == 1 or -negated <= _WORTH_SPLITTING * aim or self._budget < 2:
                self._settle(group, -negated, unit)
                continue
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            errors = list(map(self._error_alone, halves))
            # What only the two halves cause together, such as a flipped label, falls on both.
            whole = _BLIND * unit if negated == -math.inf else -negated
            lacking = whole - sum(errors) if sum(errors) < min(whole / _BLIND**2, unit) else 0
            for half, own in zip(halves, errors, strict=True):
                heapq.heappush(groups, (-(own + lacking / 2), half))

    def _settle(self, group: Sequence[Part], error: float, unit: float) -> None:
        weights = [self._guesses[site][number] + _FAINT for site, number in group]
        for (site, number), weight in zip(group, weights, strict=True):
            own = _HOPELESS * unit if error == math.inf else max(error * weight / sum(weights), _FAINT)
            self.sites[site][number] = self.sites[site][number]._replace(error=own)
            if self._is_coarse and error < math.inf:
                self._infer_others(site, own / weight)
        self._hopeless |= set(group) if error == math.inf else set()
        self._unmeasured -= set(group) if len(group) == 1 else set()

    def _infer_others(self, site: int, ratio: float) -> None:
        """What one option has shown of a site holds for the rest."""
        for number, option in enumerate(self.sites[site]):
            if (site, number) not in self._hopeless:
                self.sites[site][number] = option._replace(error=self._guesses[site][number] * ratio)
                self._unmeasured.discard((site, number))

    def _error_alone(self, parts: Collection[Part]) -> float:
        self._budget -= 1
        chosen = dict(parts)
        return self._trials.error_of_parts(tuple(chosen.get(site, 0) for site in range(len(self.sites))))


def _aim_at(check: int, checks: int, aim: float) -> float:
    """The last check is of the exact choice, even where the aim is infinite."""
    if check == checks - 1:
        return 0
    return _RETREAT * aim if check == checks - 2 and check > 1 else aim


def fewest_exact(
    savings: Sequence[float], error_with: Callable[[frozenset[int]], float], aim: float, budget: int
) -> Mapping[int, float]:
    """For sites that are either exact or not: those that must be exact, each with the error that it would add alone.

    `error_with` is given the exact ones. Its errors, like the aim, add as squares.
    """

    class Squared:
        def error(self, choice: Choice) -> float:
            return error_with(frozenset(site for site, number in enumerate(choice) if not number)) ** 2

        error_of_parts = error

        def excess(self, choice: Choice) -> float:
            return 0.0

    sites = [[Option("exact", 0, max(saving, 1)), Option("rounded", 1, 0)] for saving in savings]
    search = Search(sites, Squared(), budget)
    choice = search.find(aim**2) or search.careful
    exact = (site for site, number in enumerate(choice) if not number)
    return {site: math.sqrt(search.error_of((site, 1))) for site in exact}
