"""How much room a plan needs for inputs that it has not seen, from the number and the spread of the samples."""

import math
import statistics
from collections.abc import Sequence

from castplan.base.errors import figure

# The logarithm of a batch's error usually has about this standard deviation. A few batches cannot show their own, so
# this counts as much as that many more.
_USUAL_SPREAD, _WEIGHT_OF_USUAL = 0.2, 4
_DEVIATIONS = 2  # About one new batch in forty lies beyond.
_FEWEST_TO_TRUST = 4
_FAR_BELOW = 0.25


def error_to_expect(errors: Sequence[float]) -> float:
    """An error that few new batches will exceed. It is never below the worst of those given."""
    logs = [math.log(error) for error in errors if 0 < error < math.inf]
    if len(logs) < len(errors):  # A count of flipped results has no such spread.
        return max(errors)
    # Only the errors above the middle matter, and one batch that is nearly exact must not widen the margin.
    middle = statistics.median(logs)
    squares = 2 * sum((each - middle) ** 2 for each in logs if each > middle)
    variance = (_WEIGHT_OF_USUAL * _USUAL_SPREAD**2 + squares) / (_WEIGHT_OF_USUAL + len(logs) - 1)
    return max(*errors, math.exp(middle + _DEVIATIONS * math.sqrt(variance * (1 + 1 / len(logs)))))


def too_few_note(errors: Sequence[float], limit: float) -> list[str]:
    if len(errors) >= _FEWEST_TO_TRUST or max(errors) <= _FAR_BELOW * limit:
        return []
    return [
        f"The samples are too few to show how the error varies, and {figure(max(errors))} is not far below the "
        f"tolerance. Give at least {_FEWEST_TO_TRUST} batches."
    ]
