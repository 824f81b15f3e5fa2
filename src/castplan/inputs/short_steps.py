"""Finds the conditions on a decoder's sizes that only set apart an empty past, or one token, or one row.

Tracing takes each of these for two or more, and its checks of memory layout leave such conditions in many spellings.
They need no guard, since every generation has those sizes and is compared with the model's own.
"""

from collections.abc import Sequence
from itertools import product

from sympy import Integer

from castplan.base.generation import MASK, POSITIONS, TOKENS
from castplan.inputs.conditions import Condition, Shapes, axes_in, holds

_SHORT = ((1, 0, 1), (2, 0, 2), (2, 0, 3), (2, 1, 2), (2, 2, 1), (1, 2, 2))  # Rows, past tokens and new tokens.
_LONGER = (2, 3, 4, 5, 7, 8, 64, 255, 1 << 20)


def only_refuses_short_steps(condition: Condition, names: Sequence[str], example: Shapes) -> bool:
    """`names` and `example` are those of the decoder's flat inputs."""
    own = {n for n, name in enumerate(names) if name in (TOKENS, POSITIONS, MASK) or name.startswith("past[")}
    if "past[0]" not in names or not own.issuperset(index for index, _ in axes_in(condition)):
        return False

    def accepts(rows: int, past: int, new: int) -> bool:
        plain = {TOKENS: (rows, new), POSITIONS: (rows, new), MASK: (rows, past + new)}
        shapes = [
            plain.get(name) or (rows, shape[1], past, shape[-1]) for name, shape in zip(names, example, strict=True)
        ]
        return holds(condition, shapes)

    if all(accepts(*step) for step in _SHORT):
        return False
    near_constants = (abs(int(number)) + step for number in condition.atoms(Integer) for step in (-3, -2, -1, 0, 1))
    lengths = {*_LONGER, *(length for length in near_constants if length > 1)}
    return all(accepts(*step) for step in product((2, 3, 1 << 10), lengths, lengths))
