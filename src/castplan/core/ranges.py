"""Range checks: the ops that numbers, or what the numbers are for, hold in FP32.

Each check yields (op, reason). Some follow the graph rather than the samples, because samples with no
padding never show a mask constant and samples with no zero row never show an epsilon.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from castplan.base.errors import figure
from castplan.core.graph import Graph, Op, Operand, Origin, Profile, Trait, plain_name
from castplan.core.precisions import LowFormat
from castplan.core.rules import Kind, Role

HEADROOM = 4  # Unseen data may be this many times larger than the samples.
_LEAST_MASK = 1e3  # Masks in use go down to -1e4 or further, and scores stay far below this.
_LARGE_PRODUCT = 4096  # Of a query and a key. From here on, rounding either to float16 can move a score by 1.


class Reason(NamedTuple):
    rule: str
    text: str


Holds = Iterator[tuple[int, Reason]]


def range_checks(graph: Graph, profile: Profile, low: LowFormat) -> Holds:
    yield from _magnitudes(graph, profile, low)
    yield from _constants(graph, low)
    yield from _masks(graph, profile, low)
    yield from _epsilons(graph, low)
    yield from _whole_numbers(graph, profile, low)
    yield from _paths_to_decisions(graph, profile)
    yield from _large_scores(graph, profile)


def misfit(peak: float, low: LowFormat, role: Role = Role.DATA, headroom: int = HEADROOM) -> Reason | None:
    """Why a tensor with this largest magnitude cannot be low in this role, if it cannot."""
    if role in (Role.MASK, Role.STATISTIC):
        return None
    if peak * headroom > low.largest:
        relation = "above" if peak > low.largest else f"within {headroom}x of"
        return Reason("overflow", f"reaches {figure(peak)}, {relation} {low.name}'s {low.largest:.5g}")
    if 0 < peak < low.smallest_normal and role is not Role.BIAS:
        return Reason("underflow", f"never exceeds {figure(peak)}, too small for {low.name}")
    return None


def peak_as_read(graph: Graph, profile: Profile, value: int) -> float:
    """The largest magnitude that a reader may see, which includes what was written through any other view."""
    root = graph.values[value].root
    views = graph.aliases[root] if root in graph.writers else [value]
    return max(profile.peaks.get(view, 0.0) for view in views)


def _magnitudes(graph: Graph, profile: Profile, low: LowFormat) -> Holds:
    for value, peak in profile.peaks.items():
        if reason := misfit(peak, low):
            for op in _holders(graph, value):
                yield op, reason._replace(text=f"output {reason.text}")
    for value in profile.peaks:
        root, peak = graph.values[value].root, peak_as_read(graph, profile, value)
        is_weight = graph.origin(value) is Origin.WEIGHT
        noun, headroom = ("weight", 1) if is_weight and root not in graph.writers else ("input", HEADROOM)
        for op, operand in graph.readers[value]:
            if reason := misfit(peak, low, operand.role, headroom):
                yield op, reason._replace(text=f"{noun} {reason.text}")


def _constants(graph: Graph, low: LowFormat) -> Holds:
    for index, op in enumerate(graph.ops):
        for constant in op.constants:
            if math.isfinite(constant) and misfit(abs(constant), low):
                yield index, Reason("constant", f"its constant {figure(constant)} does not fit {low.name}")


def _masks(graph: Graph, profile: Profile, low: LowFormat) -> Holds:
    def carries(op: Op) -> bool:
        return op.rule in (Kind.MOVEMENT, Kind.FILL) or Trait.LINEAR in op.traits

    def is_huge(number: float) -> bool:
        return low.largest < abs(number) * HEADROOM < math.inf

    def is_mask(number: float) -> bool:
        return -math.inf < number <= -_LEAST_MASK

    seeds = [
        value
        for op in graph.ops
        if any(constant < 0 and is_huge(constant) for constant in op.constants) and (carries(op) or not op.operands)
        for value in op.results
    ]
    seeds += [value for value, peak in profile.peaks.items() if graph.origin(value) is Origin.WEIGHT and is_huge(peak)]
    reason = Reason("mask", f"may meet a mask constant that {low.name} would turn into infinity")
    for op, operand in downstream(graph, seeds, carries):
        if not graph.ops[op].rule.is_heavy and operand.role.is_data:
            yield op, reason

    # A smaller constant, or whatever the caller passes, is known for a mask by where it goes.
    seeds = [index for index, value in enumerate(graph.values) if value.origin is Origin.INPUT]
    seeds += [value for op in graph.ops if any(map(is_mask, op.constants)) for value in op.results]
    seeds += [
        value for value, peak in profile.peaks.items() if graph.origin(value) is Origin.WEIGHT and peak >= _LEAST_MASK
    ]
    reason = Reason("mask", f"may meet a mask constant, beside which {low.name} would lose the scores")
    feeding = _ops_before_softmax(graph, carries)
    yield from ((op, reason) for op, _ in downstream(graph, seeds, carries) if op in feeding)


def _ops_before_softmax(graph: Graph, carries: Callable[[Op], bool]) -> set[int]:
    """The ops that `carries` accepts, and whose results reach a softmax or a mask of attention through only such."""
    operands = ((op, operand) for op in graph.ops for operand in op.operands)
    scores = (operand.value for op, operand in operands if op.rule is Kind.SOFTMAX or operand.role is Role.MASK)
    return set(upstream(graph, scores, carries))


def _epsilons(graph: Graph, low: LowFormat) -> Holds:
    seeds = [
        value
        for op in graph.ops
        if Trait.GUARDS in op.traits and any(0 < abs(constant) < low.smallest_normal for constant in op.constants)
        for value in op.results
    ]
    reason = Reason("epsilon", f"relies on an epsilon that is too small for {low.name}")
    for op, _ in downstream(graph, seeds, lambda op: Trait.POWER in op.traits):
        if not graph.ops[op].rule.is_heavy:
            yield op, reason


def _whole_numbers(graph: Graph, profile: Profile, low: LowFormat) -> Holds:
    """Labels, positions and counts: an error of 1 in 3000 is tiny by any metric, and still another label."""

    def moves(op: Op) -> bool:
        return op.rule is Kind.MOVEMENT

    reason = Reason("integers", f"handles whole numbers, and {low.name} is exact only up to {low.exact_up_to}")
    seeds = _counts(profile)
    for index, op in enumerate(graph.ops):
        if Trait.PROMOTES_INTEGERS in op.traits:
            yield index, reason
            seeds += op.results if moves(op) else ()
    for value in seeds:
        if value in profile.whole and profile.peaks[value] * HEADROOM > low.exact_up_to:
            yield from ((maker, reason) for maker in _holders(graph, value))
    for index, operand in downstream(graph, seeds, moves):
        # A heavy op mixes its inputs, so to it they are numbers like any other.
        if operand.role.is_data and not graph.ops[index].rule.is_heavy:
            yield index, reason


def _paths_to_decisions(graph: Graph, profile: Profile) -> Holds:
    """Ops on the way to an index, an angle or a coordinate.

    The path ends at a heavy op, which is left to the search unless it multiplies positions or digits, or its
    result is rounded or sampled at. Rounding has a threshold at every step, so samples that cross none were only lucky,
    and the error of a coordinate grows with the image. A matmul with no weights is geometry, and the path goes on.
    """
    counts = set(_counts(profile))
    seen: set[int] = set()
    for end in sorted(graph.ops, key=lambda op: not _needs_every_digit(op)):
        is_exact = end.rule in (Kind.DECISION, Kind.ANGLE)
        pending = [operand.value for operand in end.operands if is_exact or operand.role is Role.COORDINATES]
        goal = "an integer" if end.kind is Kind.CONVERSION and Trait.ROUNDS in end.traits else plain_name(end.key.name)
        reason = Reason("exact-path", f"leads to {goal}, where small errors become large")
        while pending:
            for index in sorted(set(graph.makers(pending.pop())) - seen):
                seen.add(index)
                op = graph.ops[index]
                inputs = [operand.value for operand in op.operands]
                is_geometry = _needs_every_digit(end) and op.rule is Kind.MATMUL and not graph.weights_of(op)
                if is_geometry or (not op.rule.is_heavy and op.rule is not Kind.LOOKUP):
                    pending += inputs
                    yield index, reason
                elif (_needs_every_digit(end) and op.rule is not Kind.LOOKUP) or (
                    counts.intersection(inputs) and _only_scales(op, profile.flops.get(index, 0), profile)
                ):
                    yield index, reason


def _large_scores(graph: Graph, profile: Profile) -> Holds:
    """Cached attention whose queries and keys are large, as with large biases, and the ops that make those.

    Its scores are so far apart that short samples show no near tie, but a long text has many.
    """
    for index, attention in enumerate(graph.ops if graph.cache else ()):
        pending = [operand.value for operand in attention.operands[:2]]
        product = math.prod(profile.peaks.get(value, 0) for value in pending)
        if attention.rule is not Kind.ATTENTION or product <= _LARGE_PRODUCT:
            continue
        reason = Reason(
            "exact-path", f"a query times a key reaches {figure(product)}, where rounding changes the scores"
        )
        seen = {index}
        while pending:
            for maker in set(graph.makers(pending.pop())) - seen:
                seen.add(maker)
                if not graph.ops[maker].rule.is_heavy:
                    pending += [operand.value for operand in graph.ops[maker].operands]
        yield from ((op, reason) for op in sorted(seen))


def _needs_every_digit(op: Op) -> bool:
    rounds = op.rule is Kind.DECISION and Trait.ROUNDS in op.traits
    return rounds or any(operand.role is Role.COORDINATES for operand in op.operands)


def _only_scales(op: Op, flops: int, profile: Profile) -> bool:
    """Whether the op is an outer product, as of positions and rates, or gives integers, as from digits."""
    is_outer_product = flops <= 2 * sum(profile.elements.get(value, 0) for value in op.results)
    return is_outer_product or profile.whole.issuperset(op.results)


def _holders(graph: Graph, value: int) -> list[int]:
    """The ops that must be FP32 for this value to be. What is written in later does not concern the producer."""
    root = graph.values[value].root
    return graph.writers[root] if value != root and root in graph.writers else graph.makers(value)


def _counts(profile: Profile) -> list[int]:
    """Values of whole numbers. Zeros and ones are masks, and exact in any format."""
    return [value for value in sorted(profile.whole) if profile.peaks[value] > 1]


def downstream(graph: Graph, seeds: Iterable[int], carries: Callable[[Op], bool]) -> Iterator[tuple[int, Operand]]:
    """Every read of the seeds or their views, and of what the ops that `carries` accepts make of them."""
    pending = list(seeds)
    seen: set[int] = set()
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        root = graph.values[value].root
        if value == root or root in graph.writers:
            pending += graph.aliases[root]
        for index, operand in graph.readers[value]:
            yield index, operand
            if carries(graph.ops[index]):
                pending += graph.ops[index].results


def upstream(graph: Graph, values: Iterable[int], passes: Callable[[Op], bool]) -> list[int]:
    """The ops that these values are computed by, as far as `passes` accepts them."""
    pending, seen = list(values), set[int]()
    while pending:
        for index in graph.makers(pending.pop()):
            if index not in seen and passes(graph.ops[index]):
                seen.add(index)
                pending += (operand.value for operand in graph.ops[index].operands)
    return sorted(seen)
