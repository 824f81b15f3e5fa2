"""Holds for values that outgrow the samples: state that is carried from call to call, and sums over a free length.

No sample shows what these come to after thousands of calls, or on a far longer input, so the graph alone decides.
"""

from collections.abc import Iterable

from castplan.core.graph import Graph, Op, Origin, Profile, Trait
from castplan.core.precisions import FLOAT16, LowFormat
from castplan.core.ranges import Holds, Reason, downstream
from castplan.core.rules import Kind, Role

_CARRIED = Reason("carried", "carries state to the next call, where rounding would add up")
_POSITION_BIAS = Reason("growth", "adds positions to scores, which would lose their digits in a long input")
# What these give does not grow with their input.
_BOUNDING = (Kind.NORM, Kind.FUSED_NORM, Kind.SOFTMAX, Kind.DIVISION, Kind.ANGLE, Kind.DECISION, Kind.RECURRENT)


def growth_checks(graph: Graph, profile: Profile, low: LowFormat) -> Holds:
    accumulating = []
    for root, ends in _state(graph, profile).items():
        if path := _carrying(graph, root, ends):
            yield from ((op, _CARRIED) for op in path)
            accumulating += [root] if root in graph.writers else []
    yield from _cells(graph)
    yield from _position_biases(graph, profile)
    if low.largest <= FLOAT16.largest:
        yield from _growing(graph, accumulating, "state that accumulates")
        sums = [index for index, op in enumerate(graph.ops) if _sums_a_free_length(graph, op)]
        yield from ((op, Reason("growth", f"sums over a free length, and could outgrow {low.name}")) for op in sums)
        yield from _growing(
            graph, (value for op in sums for value in graph.ops[op].results), "a sum over a free length"
        )


def _state(graph: Graph, profile: Profile) -> dict[int, set[int]]:
    """Each root that may be state, with the ops that could give its next value.

    That is a buffer or an input that is written. It is also one of several inputs, if an output has its size, since a
    caller may feed that back.
    """
    inputs = [root for root in graph.aliases if graph.origin(root) is Origin.INPUT]
    found = {
        root: {
            op
            for output in graph.outputs
            if profile.elements.get(output) == profile.elements.get(root)
            for op in graph.makers(output)
        }
        for root in (inputs if len(inputs) > 1 else ())
    }
    return found | {root: set(ops) for root, ops in graph.writers.items() if graph.origin(root) is not Origin.COMPUTED}


def _carrying(graph: Graph, root: int, ends: set[int]) -> set[int]:
    """The light ops that take the old value into the new one. Moving it alone would round it only once."""

    def carries(op: Op) -> bool:
        return op.rule in (Kind.ARITHMETIC, Kind.MOVEMENT)

    reached = {op for op, _ in downstream(graph, [root], carries) if carries(graph.ops[op])}
    path, pending = set(), list(ends & reached)
    while pending:
        path.add(op := pending.pop())
        makers = (maker for operand in graph.ops[op].operands for maker in graph.makers(operand.value))
        pending += reached.intersection(makers) - path
    return path if any(graph.ops[op].rule is Kind.ARITHMETIC for op in path) else set()


def _cells(graph: Graph) -> Holds:
    """A recurrent op is one kernel, which would round the state that it is given."""
    outside = [root for root in graph.aliases if graph.origin(root) is Origin.INPUT]
    outside += [root for root in graph.writers if graph.origin(root) is Origin.WEIGHT]
    for op, operand in downstream(graph, outside, lambda op: op.rule is Kind.MOVEMENT):
        if graph.ops[op].rule is Kind.RECURRENT and operand.role is Role.BIAS:
            yield op, _CARRIED


def _position_biases(graph: Graph, profile: Profile) -> Holds:
    """The ops between positions and a softmax, as in ALiBi. In a long text the bias takes all the scores' digits."""

    def carries(op: Op) -> bool:
        return op.rule in (Kind.ARITHMETIC, Kind.MOVEMENT)

    def is_flags(value: int) -> bool:
        return value in profile.whole and profile.peaks[value] <= 1

    counting = (op for op in graph.ops if Trait.PROMOTES_INTEGERS in op.traits or not op.operands)
    seeds = [value for op in counting if op.rule is Kind.CONVERSION or carries(op) for value in op.results]
    seeds = [value for value in seeds if not is_flags(value)]
    # A matmul can take the bias itself, as `baddbmm` does.
    adding = {op for op, operand in downstream(graph, seeds, carries) if operand.role is Role.BIAS}
    seeds += [value for op in adding for value in graph.ops[op].results]
    reached = adding | {op for op, _ in downstream(graph, seeds, carries) if carries(graph.ops[op])}
    pending = [operand.value for op in graph.ops if op.rule is Kind.SOFTMAX for operand in op.operands]
    while pending:
        for index in sorted(reached.intersection(graph.makers(pending.pop()))):
            reached.remove(index)
            pending += [operand.value for operand in graph.ops[index].operands]
            yield index, _POSITION_BIAS


def _growing(graph: Graph, seeds: Iterable[int], origin: str) -> Holds:
    reason = Reason("growth", f"reads {origin}, which could outgrow float16")
    reads = downstream(graph, seeds, lambda op: op.rule not in _BOUNDING and Trait.BOUNDS not in op.traits)
    return ((op, reason) for op, _ in reads)


def _sums_a_free_length(graph: Graph, op: Op) -> bool:
    """A sum whose weights come from a softmax or a division is an average, as in attention."""
    if Trait.SUMS_FREE_LENGTH not in op.traits:
        return False
    seen, pending = set[int](), [operand.value for operand in op.operands]
    while pending:
        for index in set(graph.makers(pending.pop())) - seen:
            seen.add(index)
            maker = graph.ops[index]
            if maker.rule in (Kind.SOFTMAX, Kind.DIVISION):
                return False
            if maker.rule is Kind.MOVEMENT or Trait.SCALES in maker.traits:
                pending += [operand.value for operand in maker.operands]
    return True
