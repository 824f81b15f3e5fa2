"""Chooses one option for each site: a multiple-choice knapsack. All here is a pure function of the measurements.

SciPy's solver for integer programs does not fit, because it prints to standard output and cannot be told not to.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy

_MOST_STATES, _FEWEST_STATES = 2048, 32  # With no more choices than the first, the answer is exact.
_WORK = 200_000  # The states that are kept, over all the sites.
_PRICES, _HALVINGS = (-60.0, 60.0), 30  # The range of a price's logarithm, and the steps to find it.


class Option(NamedTuple):
    """One way to run a site. Errors, costs and sizes each add up over the sites."""

    name: Hashable
    error: float
    cost: float
    size: int = 0


Measurements = Sequence[Sequence[Option]]  # For each site, its options. The first adds no error.
Choice = tuple[int, ...]  # For each site, the number of its option.
Figure = Callable[[Option], float]


def error_of(option: Option) -> float:
    return option.error


def cost_of(option: Option) -> float:
    return option.cost


def size_of(option: Option) -> float:
    return option.size


def total(sites: Measurements, choice: Choice, figure: Figure) -> float:
    return sum(figure(options[number]) for options, number in zip(sites, choice, strict=True))


def least(sites: Measurements, figure: Figure) -> Choice:
    """The choice that is best by this figure, whatever the others are. Ties go to the more exact option."""
    return tuple(
        min(range(len(options)), key=lambda number: (figure(options[number]), options[number].error))
        for options in sites
    )


def solve(
    sites: Measurements, most_error: float = math.inf, most_size: float = math.inf, goal: Figure = cost_of
) -> Choice | None:
    """The choice with the least `goal` within both limits, or None if there is none."""
    limits = {figure: most for figure, most in ((error_of, most_error), (size_of, most_size)) if most < math.inf}
    best = least(sites, goal)
    if _fits(sites, best, limits):
        return best
    starts = [start for figure in limits if _fits(sites, start := least(sites, figure), limits)]
    if not starts and len(limits) == 1:
        return None
    found = _by_beam(sites, limits, goal)
    if found is not None and _fits(sites, found, limits):
        starts.append(found)
    answers = (_topped_up(sites, start, limits, goal) for start in starts)
    return min(answers, key=lambda choice: total(sites, choice, goal), default=None)


def frontier(sites: Measurements) -> list[Choice]:
    """Choices that no other beats in both error and cost, from no error to the least cost."""
    steps = []
    for site, options in enumerate(sites):
        for before, after in pairwise(_lower_hull(options)):
            steps.append((_price(options[before], options[after]), site, after))
    choice = [_lower_hull(options)[0] for options in sites]
    found = [tuple(choice)]
    for _, site, option in sorted(steps, key=lambda step: step[0]):
        choice[site] = option
        found.append(tuple(choice))
    return found


def _price(before: Option, after: Option) -> float:
    """The error that each unit of saving takes."""
    return (after.error - before.error) / (before.cost - after.cost)


def _lower_hull(options: Sequence[Option]) -> list[int]:
    """The options that are worth a step, in order. Each step has a higher price than the one before."""
    hull = [min(range(len(options)), key=lambda number: options[number][1:3])]
    while cheaper := [number for number, option in enumerate(options) if option.cost < options[hull[-1]].cost]:
        hull.append(min(cheaper, key=lambda number: (_price(options[hull[-1]], options[number]), options[number].cost)))
    return hull


def _fits(sites: Measurements, choice: Choice, limits: dict[Any, float]) -> bool:
    return all(total(sites, choice, figure) <= most for figure, most in limits.items())


def _by_beam(sites: Measurements, limits: dict[Any, float], goal: Figure) -> Choice | None:
    """Goes through the sites, and keeps the partial choices that are best once each limit has its price."""
    figures, rooms = _above_the_least(sites, [goal, *limits], [math.inf, *limits.values()])
    if not (rooms >= 0).all():
        return None
    prices = _prices(figures, rooms, numpy.ones(1))
    width = min(max(_WORK // len(sites), _FEWEST_STATES), _MOST_STATES)
    telling_apart = numpy.sqrt(numpy.arange(1, len(rooms) + 1))  # Complex numbers sort by their real parts first.
    states, steps = numpy.zeros((1, len(rooms))), []
    for options in figures:
        grown = (states[:, None] + options).reshape(-1, len(rooms))
        fitting = numpy.flatnonzero((grown <= rooms).all(1) & numpy.isfinite(grown[:, 0]))
        # Identical layers give countless equal states, and one of each is enough.
        distinct = numpy.unique(grown[fitting] @ (prices + 1j * telling_apart), return_index=True)[1]
        steps.append(fitting[distinct[:width]])
        states = grown[steps[-1]]
    if not len(states):
        return None
    state, choice = int(states[:, 0].argmin()), []
    for kept in reversed(steps):
        state, number = divmod(int(kept[state]), figures.shape[1])
        choice.append(number)
    return tuple(reversed(choice))


def _above_the_least(sites: Measurements, figures: Sequence[Figure], limits: Sequence[float]) -> tuple[Any, Any]:
    """Each figure by site and option, above the site's least, and the room that the limits leave above their sums."""
    table = numpy.full((len(sites), max(map(len, sites)), len(figures)), math.inf)
    for site, options in enumerate(sites):
        for number, option in enumerate(options):
            if all(map(math.isfinite, values := [figure(option) for figure in figures])):
                table[site, number] = values
    floors = table.min(1, keepdims=True)
    # A power of two brings each figure near 1, and changes no comparison.
    rooms, table = numpy.array(limits) - floors.sum((0, 1)), table - floors
    units = 2.0 ** numpy.frexp(numpy.nan_to_num(table, posinf=0).max(1).sum(0))[1]
    return table / units, rooms / units


def _prices(figures: Any, rooms: Any, known: Any) -> Any:
    """Adds the least price of each further limit at which the sites' own cheapest options together fit in it."""
    if (figure := len(known)) == len(rooms):
        return known
    low, high = _PRICES
    for _ in range(_HALVINGS):
        prices = _prices(figures, rooms, numpy.append(known, math.exp(middle := (low + high) / 2)))
        used = figures[numpy.arange(len(figures)), (figures @ prices).argmin(1), figure].sum()
        low, high = (low, middle) if used <= rooms[figure] else (middle, high)
    return _prices(figures, rooms, numpy.append(known, math.exp(high)))


def _topped_up(sites: Measurements, start: Choice, limits: dict[Any, float], goal: Figure) -> Choice:
    """Takes each gain that still fits, which a narrow beam may have passed by."""
    choice = list(start)
    used = {figure: total(sites, start, figure) for figure in limits}
    for site, options in enumerate(sites):
        for number, option in enumerate(options):
            now = options[choice[site]]
            after = {figure: used[figure] - figure(now) + figure(option) for figure in limits}
            if goal(option) < goal(now) and all(after[figure] <= most for figure, most in limits.items()):
                choice[site], used = number, after
    return tuple(choice)
