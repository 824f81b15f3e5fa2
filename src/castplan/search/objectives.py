"""What the search measures. An objective takes a plan, and gives the function that finds its error on one case."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from castplan.core.plan import Plan
from castplan.metrics.outputs import Comparison, Metric, OutputError, compare
from castplan.process.journal import Journal
from castplan.search.observe import Observed


class Case(NamedTuple):
    batch: int
    is_emulated: bool
    is_trial: bool = False  # Whether it is one of many runs of this batch, which are worth sharing work.


Objective = Callable[[Plan], Callable[[Case], Comparison]]


def output_error(observed: Observed, metric: Metric, plan: Plan) -> Callable[[Case], Comparison]:
    """How far the outputs are from FP32's, in torch."""
    meaning = cache(partial(observed.edits, plan))
    runner = cache(lambda is_emulated: observed.program.runner(meaning(), is_emulated))
    journal = Journal() if callable(metric) else observed.journal  # A function may have been edited since.

    def measure(case: Case) -> Comparison:
        outputs = runner(case.is_emulated)(observed.batches[case.batch], case.batch if case.is_trial else None)
        return compare(observed.reference(case.batch), outputs, metric, observed.scales)

    def recalled(case: Case) -> Comparison:
        return journal.recalled((plan.digest, metric, case[:2]), partial(measure, case), Comparison, OutputError)

    return recalled
