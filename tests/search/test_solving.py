"""The solver against brute force, and the search against models whose errors are known."""

import math
import random
from itertools import pairwise, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from castplan.search.searching import Search, fewest_exact
from castplan.search.solving import Option, cost_of, error_of, frontier, size_of, solve, total

amounts = st.integers(0, 30)
exact = st.builds(Option, st.just("exact"), st.just(0), amounts, amounts)
rounded = st.builds(Option, st.just("rounded"), amounts | st.just(math.inf), amounts, amounts)
measurements = st.lists(
    st.builds(lambda first, rest: [first, *rest], exact, st.lists(rounded, max_size=3)), min_size=1, max_size=5
)
limits = st.integers(0, 90) | st.just(math.inf)


def every_choice(sites):
    return product(*(range(len(options)) for options in sites))


@settings(max_examples=300, deadline=None)
@given(measurements, limits, limits, st.sampled_from([cost_of, size_of]))
def test_no_choice_within_the_limits_is_better(sites, most_error, most_size, goal):
    def fits(choice):
        return total(sites, choice, error_of) <= most_error and total(sites, choice, size_of) <= most_size

    best = min((total(sites, choice, goal) for choice in filter(fits, every_choice(sites))), default=None)
    found = solve(sites, most_error, most_size, goal)
    assert best is None if found is None else fits(found) and total(sites, found, goal) == best


@settings(max_examples=100, deadline=None)
@given(measurements, st.integers(0, 90), st.integers(-30, 30))
def test_the_units_change_nothing(sites, most_error, exponent):
    unit = 2.0**exponent
    scaled = [[option._replace(error=option.error * unit, cost=option.cost / unit) for option in row] for row in sites]
    costs = (total(sites, choice, cost_of) for choice in (solve(sites, most_error), solve(scaled, most_error * unit)))
    assert len(set(costs)) == 1


@settings(max_examples=200, deadline=None)
@given(measurements)
def test_nothing_beats_a_point_of_the_frontier(sites):
    def figures(choice):
        return total(sites, choice, error_of), total(sites, choice, cost_of)

    points, others = list(map(figures, frontier(sites))), list(map(figures, every_choice(sites)))
    assert points[0][0] == 0
    assert points[-1][1] == min(cost for _, cost in others)
    assert all(before[0] <= after[0] and before[1] > after[1] for before, after in pairwise(points))
    assert not any(other[0] < error and other[1] < cost for error, cost in points for other in others)


def test_a_thousand_identical_layers_are_solved():
    sites = [[Option("exact", 0, 2), Option("rounded", 1, 1)]] * 1000
    assert sum(solve(sites, 333.5)) == 333


class Adding:
    """A model whose errors simply add up."""

    def __init__(self, harms, limit):
        self.harms, self.limit, self.runs = harms, limit, 0

    def error(self, choice):
        self.runs += 1
        return sum(harm for harm, number in zip(self.harms, choice, strict=True) if number)

    error_of_parts = error

    def excess(self, choice):
        return self.error(choice) / self.limit


def sites_with(errors, savings):
    return [
        [Option("exact", 0, saving), Option("rounded", error, 0)] for error, saving in zip(errors, savings, strict=True)
    ]


@pytest.mark.parametrize("bias", [0.2, 1, 5])
def test_predictions_that_are_off_by_a_factor_are_corrected_in_a_few_runs(bias):
    rng = random.Random(0)
    harms, savings = [rng.random() ** 4 for _ in range(300)], [rng.random() for _ in range(300)]
    trials = Adding(harms, limit=10)
    choice = Search(sites_with([bias * harm for harm in harms], savings), trials, 100, is_measured=True).find(10)
    truth = sites_with(harms, savings)
    assert trials.runs <= 5
    assert total(truth, choice, error_of) <= 10
    assert total(truth, choice, cost_of) <= total(truth, solve(truth, 0.85 * 10), cost_of)


@pytest.mark.parametrize("is_measured", [False, True])
@pytest.mark.parametrize("harm", [50, math.inf])
def test_a_culprit_that_no_measurement_shows_is_found_by_halving(harm, is_measured):
    trials = Adding([harm if site == 171 else 1e-3 for site in range(256)], limit=1)
    choice = Search(sites_with([1e-3] * 256, [1] * 256), trials, 100, is_measured).find(1)
    assert [site for site, number in enumerate(choice) if not number] == [171]
    assert trials.runs < 40


def test_of_two_ops_with_the_same_error_the_one_that_saves_less_stays_exact():
    def error_with(kept):
        return math.sqrt(sum(0.36 for site in range(3) if site not in kept))

    assert list(fewest_exact([100, 1, 50], error_with, aim=1, budget=100)) == [1]


@pytest.mark.parametrize("budget", [0, 20, 10_000])
@pytest.mark.parametrize("seed", range(10))
def test_the_aim_is_held_even_if_errors_cancel_or_the_trials_run_out(seed, budget):
    rng = random.Random(seed)
    harms = [rng.choice([0, 0, 0, -0.1, 0.1, 0.3, 5]) for _ in range(40)]

    def error_with(kept):
        return abs(sum(harm for site, harm in enumerate(harms) if site not in kept))

    kept = fewest_exact([1] * 40, error_with, aim=1, budget=budget)
    assert error_with(kept.keys()) <= 1
    assert budget < 100 or len(kept) <= sum(harm > 0 for harm in harms)


def test_many_near_misses_do_not_cost_the_whole_gain():
    class NearlyMissing(Adding):
        def excess(self, choice):
            return 1.01 if sum(choice) > 50 else 0

    sites = [[Option("exact", 0, 2), Option("rounded", 1, 1)]] * 200
    search = Search(sites, NearlyMissing([1] * 200, 100), budget=0, is_measured=True)
    assert 25 < sum(search.find(100, checks=5)) <= 50
