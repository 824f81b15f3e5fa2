"""What a plan means: the casts, scales, saturated masks, stored weights and kernels that follow from it.

The frontends and eager mode only place these edits.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from castplan.base.errors import CastplanError
from castplan.core.graph import Graph, Operand, Origin
from castplan.core.plan import Decision, Plan
from castplan.core.precisions import FP32, PLAIN, WIDENING, Precision
from castplan.core.rules import Role


class Read(NamedTuple):
    """How an op takes one operand: it is multiplied by `scale` in FP32, and then cast to `dtype`."""

    dtype: str
    scale: float = 1.0
    saturates: bool = False  # Whether it is a mask, whose huge negative numbers must stay finite.

    @property
    def source_dtype(self) -> str:
        """The dtype in which the operand should arrive, so that nothing is rounded twice."""
        return self.dtype if self.scale == 1 else FP32


@dataclass(frozen=True)
class Edits:
    plan: Plan
    reads: Sequence[Sequence[Read]]  # For each op, one for each of its operands.
    homes: Mapping[int, str]  # The dtype in which each root is kept.
    scaled_weights: Mapping[int, Read]  # The roots that one op alone reads, and that can be stored as it reads them.
    results: Mapping[int, str]  # The dtype in which the cache's outputs are given, whatever `io` says.
    encoded: Mapping[int, Any] = field(default_factory=dict)  # For each op with an integer scheme, its weight.


def edits(graph: Graph, plan: Plan) -> Edits:
    for op, decision in zip(graph.ops, plan.ops, strict=True):
        if op.is_declared_fp32 and decision.lowered:
            raise CastplanError(
                f"The plan lowers {op}, which a pin or a contract now holds in FP32. Convert without the plan."
            )
    reads = [
        reads_for(tuple(operand.role for operand in op.operands), decision.precision, decision.scales)
        for op, decision in zip(graph.ops, plan.ops, strict=True)
    ]
    wanted: dict[int, set[str]] = {root: set() for root in graph.aliases}
    scaled_weights = {}
    for op, decision, op_reads in zip(graph.ops, plan.ops, reads, strict=True):
        for operand, read in zip(op.operands, op_reads, strict=True):
            root = graph.values[operand.value].root
            is_weight = graph.origin(root) is Origin.WEIGHT
            if is_weight and decision.kernel in WIDENING and operand.role.is_data:
                wanted[root].add(decision.precision.weights)
            elif not (is_weight and keeps_own_weights(decision)):
                wanted[root].add(read.source_dtype)
            if read.scale != 1 and is_own_weight(graph, operand):
                scaled_weights[root] = read

    pasts = {past: plan.ops[graph.cache_ops[0]].dtype for past, _ in graph.cache}

    def home(root: int) -> str:
        """A weight or an input is low if all its readers are. Any other tensor takes its last maker's dtype."""
        if root in pasts:
            return pasts[root]
        if may_be_stored_low(graph, root, plan.policy.io):
            return min(wanted[root]) if len(wanted[root]) == 1 else FP32
        made_as = plan.ops[makers[-1]].result_dtype if (makers := graph.makers(root)) else FP32
        # A lone op in the other low dtype is cast at once, so the graph around it is the same as without it.
        is_alone = made_as != plan.policy.dtype and len(makers) == 1 and wanted[root] <= {FP32}
        return FP32 if is_alone and plan.policy.goal.lowers_by_itself else made_as

    results = {present: pasts[past] for past, present in graph.cache}
    return Edits(plan, reads, {root: home(root) for root in graph.aliases}, scaled_weights, results)


@cache
def reads_for(roles: tuple[Role, ...], precision: Precision, scales: tuple[float, float]) -> tuple[Read, ...]:
    """How an op reads operands that have these roles. The two factors take the scales, and a bias their product."""
    dtype, of_factors = precision.arithmetic, iter(scales)

    def read(role: Role) -> Read:
        if role is Role.STATISTIC:
            return Read(FP32)
        if role is Role.MASK:
            return Read(dtype, saturates=dtype != FP32)
        return Read(dtype, next(of_factors, 1.0) if role.is_data else math.prod(scales))

    return tuple(map(read, roles))


def keeps_own_weights(decision: Decision) -> bool:
    """Whether the op's kernel rounds the FP32 weights itself, so that it has no say in how they are stored."""
    precision = decision.precision
    return bool(precision.integers) or (decision.kernel not in PLAIN and precision.weights != precision.arithmetic)


def may_be_stored_low(graph: Graph, root: int, io: str) -> bool:
    """Whether this is a weight or an input that the caller does not expect in FP32."""
    origin = graph.values[root].origin
    if origin is Origin.COMPUTED or root in graph.writers:
        return False
    return io == "low" or (origin is Origin.WEIGHT and set(graph.outputs).isdisjoint(graph.aliases[root]))


def is_own_weight(graph: Graph, operand: Operand) -> bool:
    """Whether this is a constant weight that nothing else reads."""
    root = graph.values[operand.value].root
    return graph.origin(root) is Origin.WEIGHT and root not in graph.writers and len(graph.reads_of(root)) == 1
