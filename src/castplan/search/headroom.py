"""How much room a plan needs for inputs that it has not seen. It grows as the samples and their outputs get fewer."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from castplan.metrics.outputs import Comparison, OutputError, overall, power_of

# The standard deviation of the logarithm of a batch's error. It is near the first where an output has thousands of
# numbers, whose errors average out, and near the second for one row of a classifier's logits.
_LEAST_SPREAD, _MOST_SPREAD = 0.2, 1.0
_SPREAD_OF_ONE_NUMBER = 1.5
# A few batches cannot show their own spread, so the usual one counts as so many more. Where it is wide, the worst
# inputs are rare, and it takes many more batches to prove a narrower one.
_WEIGHT_OF_USUAL, _WEIGHT_OF_WIDEST = 2, 24
_DEVIATIONS = 2.2  # One new batch in seventy lies beyond, so that three in forty seldom do.
# At that rate, 64 samples would get no room beyond their own worst. So it holds for this many times their number.
_NEW_BATCHES_FOR_A_SAMPLE = 10


def error_to_expect(comparisons: Sequence[Comparison], metric: str) -> float:
    """An error that few new batches will exceed. It is never below that of those given."""
    error = overall(comparisons)
    if rows := sum(comparison.rows for comparison in comparisons):  # The error is a count of rare events.
        return error + _DEVIATIONS * math.sqrt(error * rows + 1) / rows
    worst = [
        max(comparison.outputs, key=lambda output: output.error, default=OutputError("", 0))
        for comparison in comparisons
    ]
    # A row of logits counts as one number, since few of its classes matter. A squared metric has twice the spread.
    usual = _usual_spread([output.rows or output.numbers for output in worst]) * 2 / power_of(metric)
    expected = _seldom_exceeded([comparison.error for comparison in comparisons], usual)
    # Most of that spread is in how sure the model is. The error of a model that is unsure is far steadier.
    if all(undecided := [comparison.if_undecided for comparison in comparisons]):
        expected = min(expected, _seldom_exceeded(undecided, _usual_spread([output.numbers for output in worst])))
    return max(error, expected)


def least_headroom(batches: int, metric: str) -> float:
    """The ratio of `error_to_expect` to the error, if so many batches all have the same one."""
    return _seldom_exceeded([1.0] * batches, _LEAST_SPREAD * 2 / power_of(metric))


def as_if_unseen(by_batch: Mapping[int, Comparison], unseen: Collection[int]) -> list[Comparison]:
    """Calibration flatters the batches that it saw, so their errors are raised to the level of the others'."""
    new, old = (
        [
            comparison.error
            for number, comparison in by_batch.items()
            if (number in unseen) == is_new and comparison.error
        ]
        for is_new in (True, False)
    )
    ratio = max(statistics.geometric_mean(new) / statistics.geometric_mean(old), 1) if new and old else 1
    return [
        comparison if number in unseen else replace(comparison, error=comparison.error * ratio)
        for number, comparison in by_batch.items()
    ]


def _seldom_exceeded(errors: Sequence[float], usual_spread: float) -> float:
    logs = [math.log(error) for error in errors if 0 < error < math.inf]
    if len(logs) <= len(errors) / 2:  # Flipped results have no such spread.
        return max(errors, default=0.0)
    # Only the errors above the middle matter, and one batch that is nearly exact must not widen the margin.
    middle = statistics.median(logs)
    squares = 2 * sum((log - middle) ** 2 for log in logs if log > middle)
    weights = _WEIGHT_OF_USUAL, max(_WEIGHT_OF_USUAL, _WEIGHT_OF_WIDEST * usual_spread**2)
    variance = max((weight * usual_spread**2 + squares) / (weight + len(logs) - 1) for weight in weights)
    deviations = max(_DEVIATIONS, -statistics.NormalDist().inv_cdf(1 / (_NEW_BATCHES_FOR_A_SAMPLE * len(logs))))
    return math.exp(middle + deviations * math.sqrt(variance * (1 + 1 / len(logs))))


def _usual_spread(counts: Sequence[int]) -> float:
    """A count of 0 is unknown, as under a metric function."""
    numbers = statistics.median([count or math.inf for count in counts] or [1])
    return min(_LEAST_SPREAD + _SPREAD_OF_ONE_NUMBER / numbers, _MOST_SPREAD)
