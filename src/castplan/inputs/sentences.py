"""Says a condition on sizes in words, such as "sound: dimension 1 must be a multiple of 256".

Tracing spells one limit in many ways, so a condition on a single size is described by the sizes that it lets through.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

from sympy import Indexed, Integer

from castplan.inputs.conditions import Condition, compiled, joined, parts_of, position_of, spell

_DENSE = 4096  # Every size up to this one is tried. Above it, only a few are.
_LARGEST = 1 << 40
_MOST_LISTED = 6

_RELATIONS = {
    "Eq": "equal",
    "NotEq": "differ from",
    "Lt": "be less than",
    "LtE": "be at most",
    "Gt": "be more than",
    "GtE": "be at least",
}
_MIRRORED = {"Lt": "Gt", "LtE": "GtE", "Gt": "Lt", "GtE": "LtE"}


def sentences(conditions: Iterable[Condition], names: Sequence[str]) -> list[str]:
    """The conditions on one size share a sentence. `names` are those of the flat inputs."""
    groups: dict[Condition, list[Condition]] = {}
    for condition in conditions:
        sizes = condition.atoms(Indexed)
        groups.setdefault(sizes.pop() if len(sizes) == 1 else condition, []).append(condition)
    return list(dict.fromkeys(sentence(joined("And", group), names) for group in groups.values()))


def sentence(condition: Condition, names: Sequence[str]) -> str:
    sizes = condition.atoms(Indexed)
    if len(sizes) == 1 and (allowed := _allowed(condition)):
        return f"{_subject(sizes.pop(), names)} must {allowed}"
    match parts_of(condition):
        case "And", *parts:
            return ", and ".join(sentence(part, names) for part in parts)
        case "Or", *parts:
            return "either " + ", or ".join(sentence(part, names) for part in parts)
        case relation, left, right if relation in _RELATIONS:
            if left.is_Number or (relation == "Eq" and isinstance(left, Indexed) and isinstance(right, Indexed)):
                relation, left, right = _MIRRORED.get(relation, relation), right, left
            subject = _subject(left, names) if isinstance(left, Indexed) else _quantity(left, names)
            match relation, parts_of(left):
                case "Eq" | "NotEq", ("Mod", total, divisor) if right == 0:
                    verb = "be" if relation == "Eq" else "not be"
                    return f"{_quantity(total, names)} must {verb} a multiple of {_quantity(divisor, names)}"
            return f"{subject} must {_RELATIONS[relation]} {_quantity(right, names)}"
    return f"{_quantity(condition, names)} must hold"


def _subject(size: Indexed, names: Sequence[str]) -> str:
    index, *axis = position_of(size)
    return f"{names[index]}: dimension {axis[0]}" if axis else names[index]


def _quantity(part: Condition, names: Sequence[str]) -> str:
    if isinstance(part, Indexed):
        index, *axis = position_of(part)
        return f"dimension {axis[0]} of {names[index]}" if axis else names[index]
    match parts_of(part):
        case "Mult", Indexed(rank=2) as first, Indexed(rank=2) as second if first.indices[0] == second.indices[0]:
            return f"dimension {position_of(first)[1]} times {_quantity(second, names)}"
    return spell(part, names, "({name}'s dimension {axis})")


@lru_cache(maxsize=1024)
def _allowed(condition: Condition) -> str | None:
    """What follows "must", or None if the sizes follow no pattern that is easy to say."""
    passes = _test_of(condition)
    constants = [abs(int(number)) for number in condition.atoms(Integer)]
    near_constants = (constant + step for constant in constants for step in (-1, 0, 1) if constant > _DENSE)
    sparse = sorted({*near_constants, *(1 << power for power in range(12, _LARGEST.bit_length()))})
    good = [size for size in range(1, _DENSE) if passes(size)]
    large = [size for size in sparse if passes(size)]
    if not good and not large:
        return "be 0" if passes(0) else None
    if not large and len(good) <= 2:
        return f"be {_listed(good)}"

    if len(good) < 2:  # The smallest size that passes is a large one.
        if len(good + large) == 1 and not passes((only := (good + large)[0]) + 1):
            return f"be {only}"
        is_lower_bound = not good and large == sparse[sparse.index(large[0]) :]
        return f"be at least {_edge(passes, large[0], 1)}" if is_lower_bound else None

    least, step = good[0], min(after - before for before, after in pairwise(good))
    is_bounded = not passes(least + _LARGEST * step)
    most = good[-1] if is_bounded else None
    if is_bounded and good[-1] + step >= _DENSE:
        most = least + step * _edge(lambda count: passes(least + step * count), (good[-1] - least) // step, _LARGEST)
    expected = range(least, min(most or _DENSE, _DENSE - 1) + 1, step)
    missing = sorted(set(expected) - set(good))
    is_in_pattern = [size for size in sparse if size <= (most or size) and (size - least) % step == 0] == large
    if len(missing) > _MOST_LISTED or not set(good) <= set(expected) or not is_in_pattern:
        return _all_but_multiples(good, passes)

    clauses = []
    if step > 1:
        clauses.append(_multiple(least, step))
    if least > step:
        clauses.append(f"from {least} to {most}" if most else f"at least {least}")
    elif most:
        clauses.append(f"at most {most}")
    if not clauses:
        return f"not be {_listed(missing)}" if missing else "be at least 1"
    return "be " + " and ".join(clauses) + (f", but not {_listed(missing)}" if missing else "")


def _all_but_multiples(good: Sequence[int], passes: Callable[[int], bool]) -> str | None:
    bad = sorted(set(range(1, _DENSE)) - set(good))
    step = bad[1] - bad[0] if len(bad) > 1 else 0
    if step and bad == list(range(bad[0] % step or step, _DENSE, step)) and not passes(bad[0] + step * _LARGEST):
        return f"not be {_multiple(bad[0], step)}"
    return None


def _multiple(example: int, step: int) -> str:
    return f"a multiple of {step}" + (f" plus {example % step}" if example % step else "")


def _test_of(condition: Condition) -> Callable[[int], bool]:
    (index, *axis), function = position_of(next(iter(condition.atoms(Indexed)))), compiled(condition)

    def passes(size: int) -> bool:
        shapes: Any = {index: {axis[0]: size} if axis else size}
        try:
            return bool(function(shapes))
        except (ArithmeticError, ValueError):  # A size for which the condition has no value does not meet it.
            return False

    return passes


def _edge(passes: Callable[[int], bool], inside: int, outside: int) -> int:
    """The last number that passes, on the way from one that does to one that does not."""
    while abs(outside - inside) > 1:
        middle = (inside + outside) // 2
        inside, outside = (middle, outside) if passes(middle) else (inside, middle)
    return inside


def _listed(sizes: Sequence[int]) -> str:
    *others, last = map(str, sizes)
    return f"{', '.join(others)} or {last}" if others else last
