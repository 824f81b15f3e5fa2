"""Collects every reason, short of measurement, for an op to stay FP32."""

from collections.abc import Collection
from itertools import chain

from castplan.core.exact import exact_ops
from castplan.core.graph import Graph, Origin, Profile, Trait
from castplan.core.growth import growth_checks
from castplan.core.precisions import LowFormat
from castplan.core.ranges import Holds, Reason, range_checks
from castplan.core.rules import Kind, Tier
from castplan.core.selectors import Selection


def find_holds(
    graph: Graph,
    profile: Profile,
    low: LowFormat,
    selection: Selection,
    rescaled: Collection[int],
    waived: Collection[Kind],
) -> dict[int, Reason]:
    """For each held op, the first reason that applies. `force_low` overrides all but the first three."""
    holds = {op: Reason("keep_fp32", f'keep_fp32 "{text}"') for op, text in selection.kept.items()}
    for op, reason in chain(_by_contract(graph), _state(graph)):
        holds.setdefault(op, reason)
    for found in (
        _by_rule(graph, waived),
        _by_author(graph),
        _unseen(graph, profile),
        range_checks(graph, profile, low),
        exact_ops(graph, profile).items(),
        growth_checks(graph, profile, low),
    ):
        for op, reason in found:
            if op not in selection.forced and not (op in rescaled and reason.rule in ("overflow", "underflow")):
                holds.setdefault(op, reason)
    return holds


def _by_contract(graph: Graph) -> Holds:
    for index, op in enumerate(graph.ops):
        if op.contract and not op.contract.accepts_low:
            rule = "contract" if Trait.CUSTOM in op.traits else "author"
            yield index, Reason(rule, f"{op.contract.owner} asks for FP32")


def _state(graph: Graph) -> Holds:
    for root, writers in graph.writers.items():
        value = graph.values[root]
        if value.origin is not Origin.COMPUTED:
            for op in writers:
                yield op, Reason("state", f"writes to {value.name}, which outlives the call")


def _by_rule(graph: Graph, waived: Collection[Kind]) -> Holds:
    for index, op in enumerate(graph.ops):
        if op.rule.tier in (Tier.SENSITIVE, Tier.FIXED) and op.rule not in waived:
            yield index, Reason(op.rule.label, op.rule.reason)


def _by_author(graph: Graph) -> Holds:
    """Autocast-off regions, and ops that read nothing but what `.float()` gave.

    One operand is not enough: `layer(x.float())` is how most models accept their input.
    """
    asked = {index for index, value in enumerate(graph.values) if value.asked_fp32}
    for index, op in enumerate(graph.ops):
        if Trait.AUTOCAST_OFF in op.traits:
            yield index, Reason("author", "the model turns autocast off here")
        elif op.operands and all(operand.value in asked for operand in op.operands):
            yield index, Reason("author", "the model calls .float() on all its inputs")


def _unseen(graph: Graph, profile: Profile) -> Holds:
    for index, op in enumerate(graph.ops):
        if index not in profile.flops:
            yield index, Reason("unseen", "no sample took this branch")
        elif any(operand.value not in profile.peaks for operand in op.operands):
            yield index, Reason("unseen", "takes the result of a branch that no sample took")
