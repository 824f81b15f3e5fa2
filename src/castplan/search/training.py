"""Brings a plan's gradients within their tolerance, and finds the loss scales at which they stay there."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from castplan.base.errors import ToleranceError, figure
from castplan.base.log import log
from castplan.core.pinning import Site, site_of, with_pins
from castplan.core.plan import Plan
from castplan.core.planner import assemble
from castplan.core.precisions import FLOAT16, LOW_FORMATS
from castplan.core.ranges import Reason
from castplan.core.selectors import select
from castplan.eager.training.orders import low_sites
from castplan.metrics.gradients import GradientReport, LayerGradient
from castplan.search.backend import Bench, Tuned
from castplan.search.gradient_ranges import RULE, GradientRanges
from castplan.search.gradients import LEAST_SCALE, GradientJudge, norm_of
from castplan.search.searching import fewest_exact
from castplan.search.trials import verify

# The worst weight's error varies much more between batches than an output's does.
_SEARCH_AIM, _ENOUGH = 0.4, 0.75
_SHARE_FOR_ONE_ROUNDING = 0.2
_ROUNDS = 3
_NOMINAL_SECONDS, _FEWEST_TRIALS, _MOST_TRIALS = 60, 16, 400
_LEAST_POWER, _LARGEST_POWER = int(math.log2(LEAST_SCALE)), 32


def tune_gradients(tuned: Tuned, bench: Bench, judge: GradientJudge, tolerance: float | None, may_pin: bool) -> Tuned:
    plan, limit = tuned.plan, math.inf if tolerance is None else tolerance
    numbers, graph = range(len(judge.batches)), bench.judge.observed.program.graph
    pins: dict[Site, Reason] = {}
    forced = {site_of(plan.ops[op]) for op in select(graph, plan.policy).forced}
    sites = [site for site in low_sites(plan) if site not in forced] if may_pin and tolerance is not None else []
    if sites and plan.policy.dtype == FLOAT16.name:
        ranges = GradientRanges(judge.original, sites, LOW_FORMATS[plan.policy.dtype], _SHARE_FOR_ONE_ROUNDING * limit)
        with bench.progress.stage("observing the gradients", len(numbers)) as advance:
            for number in numbers:
                judge.in_fp32(number, watcher=ranges)
                advance()
        pins |= ranges.pins

    work: Counter[Site] = Counter()
    for op, flops in bench.judge.observed.profile.flops.items():
        work[site_of(plan.ops[op])] += flops
    for round_ in range(_ROUNDS + 2):
        with bench.progress.stage("verifying the gradients", len(numbers)) as advance:
            errors = [(judge.errors(with_pins(plan, pins), number), advance())[0] for number in numbers]
        worst = max(numbers, key=lambda number: max(errors[number].values()))
        error, rest = max(errors[worst].values()), [site for site in sites if site not in pins]
        log.info("With %d pins for gradients, their error is %s.", len(pins), figure(error))
        if error <= _ENOUGH * limit or not rest:
            break
        budget = _budget(bench, worst) >> round_
        with bench.progress.stage("searching for the ops to keep FP32") as advance:
            measure = partial(_trial, judge, with_pins(plan, pins), worst, rest, advance)
            aim = _SEARCH_AIM * limit if round_ < _ROUNDS else 0
            found = fewest_exact([work[site] for site in rest], measure, aim, budget)
        pins |= {rest[index]: _reason(added) for index, added in found.items()}
    if error > limit:
        name = max(errors[worst], key=errors[worst].__getitem__)
        way = "Narrow force_low, or raise" if forced else "Raise" if may_pin else "Convert without the plan, or raise"
        raise ToleranceError(
            f"The gradient of {name} has an error of {figure(error)}, above {figure(limit)}. {way} gradient_tolerance."
        )

    if pins:
        plan = assemble(graph, plan.policy, plan.fingerprints, with_pins(plan, pins).ops)
        tuned = replace(tuned, plan=plan, verdict=verify(plan, bench.judge, bench.progress), frontier=())
        if tuned.verdict.error > plan.policy.limit:
            raise ToleranceError(
                f"With the pins that the gradients need, the outputs' error is {figure(tuned.verdict.error)}. Errors "
                "had cancelled before. Convert with another tolerance."
            )
    with bench.progress.stage("trying loss scales"):
        scales = _safe_scales(judge, plan, limit) if plan.policy.dtype == FLOAT16.name and low_sites(plan) else None
    norms = {name: norm_of(gradient) for name, gradient in judge.reference(0).gradients.items()}
    return replace(tuned, gradients=GradientReport(error, tolerance, scales, _by_layer(errors, norms)))


def _trial(
    judge: GradientJudge,
    plan: Plan,
    number: int,
    sites: Sequence[Site],
    advance: Callable[[], None],
    pinned: frozenset[int],
) -> float:
    advance()
    error = judge.worst(with_pins(plan, {sites[index]: _reason(math.inf) for index in pinned}), number)
    log.info("A trial with %d pins has a gradient error of %s.", len(pinned), figure(error))
    return error


def _reason(error: float) -> Reason:
    outcome = "turns non-finite" if error == math.inf else f"gets an error of about {figure(error)}"
    return Reason(RULE, f"when low, a weight's gradient {outcome}")


def _budget(bench: Bench, number: int) -> int:
    """The number of trials, from rough costs for a step's FLOPs, its weights and each op's Python work."""
    observed = bench.judge.observed
    seconds = 3 * observed.facts[number].flops / 1e11 + observed.program.weight_bytes(None) / 5e8
    seconds += len(observed.program.graph.ops) * 5e-4
    return int(min(max(_NOMINAL_SECONDS / seconds, _FEWEST_TRIALS), _MOST_TRIALS))


def _safe_scales(judge: GradientJudge, plan: Plan, limit: float) -> tuple[float, float]:
    """Each batch can only narrow the window, and one run tells if it does."""
    least, largest = 0, _LARGEST_POWER

    def narrowed(power: int, fails: Callable[[int], bool]) -> int:
        """The nearest power that passes, on the way to the least promised one."""
        if power == _LEAST_POWER or not fails(power):
            return power
        step = 1 if power < _LEAST_POWER else -1
        powers = range(power + step, _LEAST_POWER, step)
        return [*powers, _LEAST_POWER][bisect_left(powers, True, key=lambda power: not fails(power))]

    for number in range(len(judge.batches)):
        least = narrowed(least, partial(lambda n, power: judge.worst(plan, n, 2.0**power) > limit, number))
        largest = narrowed(largest, partial(lambda n, power: judge.overflows(plan, n, 2.0**power), number))
    return 2.0**least, 2.0**largest


def _by_layer(errors: Sequence[Mapping[str, float]], norms: Mapping[str, float]) -> tuple[LayerGradient, ...]:
    worst: dict[str, float] = defaultdict(float)
    sizes: dict[str, float] = defaultdict(float)
    for name, error in (item for by_weight in errors for item in by_weight.items()):
        worst[name.rpartition(".")[0]] = max(worst[name.rpartition(".")[0]], error)
    for name, norm in norms.items():
        sizes[name.rpartition(".")[0]] = math.hypot(sizes[name.rpartition(".")[0]], norm)
    return tuple(LayerGradient(module, error, sizes[module]) for module, error in worst.items())
