"""Refuses a model that branches on a tensor's values in code that tracing skips.

Code behind `if not torch.compiler.is_compiling()` leaves nothing in the graph. Most of it is harmless: it checks an
input, or drops a mask that hides nothing. So each such branch is steered the other way, and judged by its result.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from castplan.base.errors import CaptureError
from castplan.capture.exported.trials import Outcome, Twins, same_outcome
from castplan.capture.exported.value_reads import HUGE_COUNT, Site, ValueReads
from castplan.process.state import SAME
from castplan.programs.program import Inputs

_FACTORS = (1000.0, 0.001, -1.0, 0.0)
_FAR_FACTORS = (1e7, 1e14, 1e-10)  # A branch that clamps does nothing until the values really are that far out.
_SAME_AT_EXTREMES = 30 * SAME  # Extreme inputs magnify the rounding of FP32.
_WRONG_NUMBERS = {float: (1e30, -1e30, 0.0, math.nan), int: (HUGE_COUNT, 0, 1, -1)}


def check_hidden_branches(twins: Twins, example: Inputs, samples: Iterable[Inputs]) -> None:
    usual = _watched(twins, example)[1]
    hidden = {site: answers for site, answers in usual.answers.items() if site not in twins.captured_reads}
    if not hidden:
        return
    unseen = {site for site, answers in hidden.items() if len(answers) == 1}  # Their other branch has not run yet.
    paths = [usual.calls]  # The sequences of calls on which the graph was seen to agree with the model.

    def try_out(inputs: Inputs) -> None:
        expected, reads = _watched(twins, inputs)
        turned = [site for site, answers in hidden.items() if reads.answers.get(site, set()) - answers]
        suspects = turned or [site for site, answers in hidden.items() if len(answers) != 1]
        if expected is not None and suspects:
            if not same_outcome(expected, twins.graph(inputs, None), _SAME_AT_EXTREMES):
                raise _refusal(suspects[0], "takes a path that the graph lacks for some inputs")
            # A test that an earlier one now skips is that one's fallback, and may have no other answer at all.
            unseen.difference_update(turned, hidden.keys() - reads.answers.keys() if turned else ())
            paths.append(reads.calls)

    is_own_code = not usual.calls.keys().isdisjoint(hidden)
    for inputs in _extremes(example, _FACTORS + (_FAR_FACTORS if is_own_code else ())):
        try_out(inputs)
    actual = twins.graph(example, None)
    for site in sorted(unseen):
        forced = _watched(twins, example, flipped=site)[0]
        if forced is None or same_outcome(forced, actual):  # The branch only raises an error, or changes nothing.
            unseen.discard(site)
    detours = [
        (site, path)
        for site in usual.numbers
        if site in hidden
        for path in _detours(twins, example, usual, site, actual)
    ]

    def unsettled() -> list[Site]:
        return sorted([*unseen, *(site for site, path in detours if path is None or path not in paths)])

    # A branch that is forced may fail only because its condition is false. A sample that takes it settles that.
    for inputs in itertools.takewhile(lambda _: unsettled(), samples):
        try_out(inputs)
    if sites := unsettled():
        raise _refusal(sites[0], "has a branch that no sample takes, and that would change the result")


def _detours(
    twins: Twins, example: Inputs, usual: ValueReads, site: Site, actual: Outcome
) -> Iterator[dict[Site, None] | None]:
    """The calls that the model makes for each wrong number at this site that changes its result.

    A float that changes the result through the same calls, as in `x / max(peak, 1)`, gives None. An integer that does
    so is a count or an index, and is no branch.
    """
    for number in _WRONG_NUMBERS[usual.numbers[site]]:
        forced, reads = _watched(twins, example, site, number)
        has_new_calls = bool(reads.calls.keys() - usual.calls.keys())
        if forced is None:
            yield from [reads.calls] if has_new_calls and reads.stopped_a_count else []
        elif not same_outcome(forced, actual):
            if reads.calls != usual.calls:
                yield reads.calls
            elif isinstance(number, float):
                yield None


def _watched(
    twins: Twins, inputs: Inputs, flipped: Site | None = None, number: float = 0
) -> tuple[Outcome, ValueReads]:
    reads = ValueReads(flipped, number)
    return twins.model(inputs, reads), reads


def _extremes(example: Inputs, factors: Sequence[float]) -> Iterator[Inputs]:
    """The example with its floats scaled, and with its masks full and then with a hole."""

    def is_float(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_floating_point()

    def is_mask(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.numel() > 0 and bool(((value == 0) | (value == 1)).all())

    def with_a_hole(mask: torch.Tensor) -> torch.Tensor:
        holed = torch.ones_like(mask, memory_format=torch.contiguous_format)
        holed.view(-1)[-1] = 0
        return holed

    for factor in factors if any(map(is_float, example)) else ():
        yield [value * factor if is_float(value) and not is_mask(value) else value for value in example]
    masks = [is_mask(value) for value in example]
    for change in (torch.ones_like, with_a_hole) if any(masks) else ():
        inputs = [change(value) if mask else value for value, mask in zip(example, masks, strict=True)]
        if not all(new is old or torch.equal(new, old) for new, old in zip(inputs, example, strict=True)):
            yield inputs


def _refusal(site: Site, problem: str) -> CaptureError:
    return CaptureError(
        f"The model reads a tensor's values at {site}, in code that it skips while it is captured. There it {problem}."
        "\nWrite that step with torch.where or torch.cond, so that it is the same in both cases."
    )
