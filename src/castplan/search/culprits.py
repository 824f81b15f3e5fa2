"""Names the layers that make a saved plan miss its tolerance."""

from castplan.base.errors import first_few
from castplan.core.plan import Plan
from castplan.search.backend import Bench
from castplan.search.integers import IntegerSite
from castplan.search.judge import Verdict
from castplan.search.sensitivity import sensitivity_of

_ENOUGH = 0.5  # The share of the integers' error that the layers named make up.


def culprits(plan: Plan, bench: Bench, verdict: Verdict) -> str:
    """A sentence that starts with a space, or nothing for a plan with no integers."""
    if not plan.integer_dtypes:
        return ""
    observed, errors = bench.judge.observed, {}
    worst = max(range(len(verdict.comparisons)), key=lambda number: verdict.comparisons[number].error)
    sensitivity = sensitivity_of(observed, bench.metric, worst, with_layers=True)
    for group in observed.calibration.groups:
        decision = plan.ops[next(iter(group.names))]
        if decision.scheme:
            site = IntegerSite(group, {}, observed.calibration)
            errors[decision] = site.error(decision.precision, sensitivity and sensitivity.influences)
    whole, named, share = sum(errors.values()) or 1, [], 0.0
    for decision in sorted(errors, key=errors.__getitem__, reverse=True):
        if share < _ENOUGH:
            share += errors[decision] / whole
            named.append(f"{decision.key} ({errors[decision] / whole:.0%})")
    return f" Most of the integers' error now comes from: {first_few(named)}."
