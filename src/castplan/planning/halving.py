"""Finds a set of pins that is enough, and from which no single pin can be dropped.

It starts with every candidate pinned, which passes, and releases as many as it can, halving any group that
fails. So the pins in hand always pass, and stopping early costs only precision that was not needed.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from heapq import nlargest

Trial = Callable[[frozenset[int]], float]  # It gives the error with these ops pinned.
Blame = Callable[[int], float]  # It guesses how likely an op is to need a pin.

_SUSPECTS = 4
_FEWEST_TO_GUESS = 16  # Halving a smaller group takes no more trials than a guess.


def fewest_pins(
    trial: Trial, groups: Sequence[Sequence[int]], aim: float, budget: int, blame: Blame | None = None
) -> dict[int, float | None]:
    """`groups` holds the candidates, those most worth lowering first. Each may use most of the trials that are left.

    If `blame` points to the right few ops of a group, the number of trials does not grow with the group.

    Returns each pin with the error that dropping it alone gives, or None if the trials ran out before that.
    """
    pins = frozenset(op for group in groups for op in group)
    evidence: dict[int, tuple[frozenset[int], float]] = {}  # Each error, with the pins among which it was measured.
    trials = 0
    trial = cache(trial)  # Once half of a group is released, the other half repeats the trial that failed.

    def release(ops: Sequence[int]) -> bool:
        nonlocal pins, trials
        trials += 1
        error = trial(pins.difference(ops))
        if error <= aim:
            pins = pins.difference(ops)
        elif len(ops) == 1:
            evidence[ops[0]] = pins, error
        return error <= aim

    def narrowed(group: Sequence[int]) -> Sequence[int]:
        """Releases all but the suspects if they cause most of the error. Otherwise the heaviest ops must go first."""
        if blame is None or len(group) < _FEWEST_TO_GUESS or (error := trial(pins.difference(group))) <= aim:
            return group
        suspects = set(nlargest(_SUSPECTS, group, key=blame))
        others = [op for op in group if op not in suspects]
        if trial(pins.difference(others)) < error / 2 and release(others):
            return [op for op in group if op in suspects]
        return group

    for number, group in enumerate(groups, 1):
        kept_back = budget // 4**number if number < len(groups) else 0
        pending = deque([narrowed(group)] if group else [])
        while pending and trials < budget - kept_back:
            ops = pending.popleft()
            if not release(ops) and len(ops) > 1:
                pending += (ops[: len(ops) // 2], ops[len(ops) // 2 :])

    # Errors can cancel, so a pin that was needed may not be once others are gone.
    while trials < budget:
        stale = (op for group in groups for op in group if op in pins and evidence.get(op, (None,))[0] != pins)
        if (op := next(stale, None)) is None:
            break
        release([op])
    return {op: evidence[op][1] if op in evidence else None for op in sorted(pins)}
