"""The ops whose every rounding counts, that of their weights too, however far they are from where it does harm."""

from collections.abc import Callable, Iterable

from castplan.core.graph import Graph, Op, Profile, Trait, plain_name
from castplan.core.ranges import Reason
from castplan.core.rules import Kind

_SIZE = Reason("exact-path", "leads to a size, which any rounding could change")
_PHASE = Reason("exact-path", "leads to an oscillator's phase, where any rounding adds up over time")
_LONG_PHASE = 500  # In radians. One rounding to float16 moves such an angle by a quarter of a radian.


def exact_ops(graph: Graph, profile: Profile) -> dict[int, Reason]:
    sizing = (index for index, op in enumerate(graph.ops) if Trait.SETS_SIZES in op.traits)
    angles = (operand.value for op in graph.ops if op.rule is Kind.ANGLE for operand in op.operands)
    long_angles = (value for value in angles if profile.peaks.get(value, 0) > _LONG_PHASE)
    nearby = (graph.ops[index] for index in _upstream(graph, long_angles, lambda op: not op.rule.is_heavy))
    phases = (value for op in nearby if _is_running_sum(op) for value in op.results)
    return dict.fromkeys(_upstream(graph, phases, lambda op: True), _PHASE) | dict.fromkeys(sizing, _SIZE)


def _is_running_sum(op: Op) -> bool:
    return plain_name(op.key.name) in ("cumsum", "onnx::CumSum")


def _upstream(graph: Graph, values: Iterable[int], passes: Callable[[Op], bool]) -> list[int]:
    """The ops that these values are computed by, as far as `passes` accepts them."""
    pending, seen = list(values), set[int]()
    while pending:
        for index in graph.makers(pending.pop()):
            if index not in seen and passes(graph.ops[index]):
                seen.add(index)
                pending += (operand.value for operand in graph.ops[index].operands)
    return sorted(seen)
