"""Finds a set of pins that is enough, and from which no single pin can be dropped.

It starts with every candidate pinned, which passes, and releases as many as it can, halving any group that
fails. So the pins in hand always pass, and stopping early costs only precision that was not needed.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cache

Trial = Callable[[frozenset[int]], float]  # It gives the error with these ops pinned.


def fewest_pins(trial: Trial, groups: Sequence[Sequence[int]], aim: float, budget: int) -> dict[int, float | None]:
    """`groups` holds the candidates, those most worth lowering first. Each gets an equal part of the budget.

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

    for number, group in enumerate(groups, 1):
        pending = deque([group] if group else [])
        while pending and trials < budget * number // len(groups):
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
