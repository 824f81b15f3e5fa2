"""The ops whose every rounding counts, that of their weights too, however far they are from where it does harm."""

from collections.abc import Iterator

from castplan.core.graph import Graph, Op, Profile, Trait, plain_name
from castplan.core.ranges import Reason, upstream
from castplan.core.rules import Kind

_SIZE = Reason("exact-path", "leads to a size, which any rounding could change")
_PHASE = Reason("exact-path", "leads to an oscillator's phase, where any rounding adds up over time")
ROUTER = Reason("exact-path", "chooses what later layers compute, and any rounding could change the choice")
_CHOICES = ("topk", "sort", "argsort", "max", "argmax")
_MOST_EXPERTS = 1024  # A wider layer is a head over classes or tokens, which is too dear to keep without measuring.
_LONG_PHASE = 500  # In radians. One rounding to float16 moves such an angle by a quarter of a radian.


def exact_ops(graph: Graph, profile: Profile) -> dict[int, Reason]:
    sizing = (index for index, op in enumerate(graph.ops) if Trait.SETS_SIZES in op.traits)
    angles = (operand.value for op in graph.ops if op.rule is Kind.ANGLE for operand in op.operands)
    long_angles = (value for value in angles if profile.peaks.get(value, 0) > _LONG_PHASE)
    nearby = (graph.ops[index] for index in upstream(graph, long_angles, lambda op: not op.rule.is_heavy))
    phases = (value for op in nearby if _is_running_sum(op) for value in op.results)
    found = dict.fromkeys(_routers(graph, profile), ROUTER)
    return found | dict.fromkeys(upstream(graph, phases, lambda op: True), _PHASE) | dict.fromkeys(sizing, _SIZE)


def _routers(graph: Graph, profile: Profile) -> Iterator[int]:
    """The narrow layers whose largest results are chosen in the middle of a model, as experts are.

    Few tokens are near a tie, so samples on which no choice changed were only lucky.
    """
    layers = [index for index, op in enumerate(graph.ops) if op.rule.is_heavy and graph.weights_of(op)]
    for choice in graph.ops[: max(layers, default=0)]:
        if choice.rule is not Kind.DECISION or plain_name(choice.key.name) not in _CHOICES:
            continue
        scores = [operand.value for operand in choice.operands]
        on_the_way = upstream(graph, scores, lambda op: not op.rule.is_heavy)
        scores += [operand.value for index in on_the_way for operand in graph.ops[index].operands]
        makers = {index for value in scores for index in graph.makers(value)}.intersection(layers)
        # Scores that many layers add up to are features, such as a residual stream.
        if len(makers) == 1 and _is_narrow(graph, profile, router := makers.pop()):
            yield router


def _is_narrow(graph: Graph, profile: Profile, index: int) -> bool:
    op = graph.ops[index]
    results = sum(profile.elements.get(value, 0) for value in op.results)
    weights = sum(profile.weights.get(root, 0) for root in graph.matrices_of(op))
    # Each result takes two FLOPs for each input, and the weights are inputs times outputs.
    return op.rule is Kind.MATMUL and 0 < 2 * results * weights <= _MOST_EXPERTS * profile.flops.get(index, 0)


def _is_running_sum(op: Op) -> bool:
    return plain_name(op.key.name) in ("cumsum", "onnx::CumSum")
