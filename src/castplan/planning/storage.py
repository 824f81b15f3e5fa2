"""The dtype in which each tensor is kept. It follows from the ops' decisions."""

from collections.abc import Iterator, Sequence

from castplan.planning.formats import FP32
from castplan.planning.graph import Graph, Op, Operand, Origin
from castplan.planning.plan import PACKED, Decision
from castplan.planning.rules import Role, role_of
from castplan.planning.scaling import scale_of


def reads_as(op: Op, operand: Operand, decision: Decision) -> str:
    return FP32 if is_read_in_fp32(op, operand, decision.scales) else decision.dtype


def is_read_in_fp32(op: Op, operand: Operand, scales: tuple[float, float]) -> bool:
    """Even if the op is low."""
    return role_of(op, operand) is Role.STATISTIC or scale_of(op, operand, scales) != 1


def reads_of(graph: Graph, root: int) -> Iterator[tuple[int, Operand]]:
    for alias in graph.aliases[root]:
        yield from graph.readers[alias]


def may_be_stored_low(graph: Graph, root: int, io: str) -> bool:
    """True of a weight or input that the caller does not expect in FP32."""
    origin = graph.values[root].origin
    if origin is Origin.COMPUTED or root in graph.writers:
        return False
    return io == "low" or (origin is Origin.WEIGHT and set(graph.outputs).isdisjoint(graph.aliases[root]))


def root_dtypes(graph: Graph, decisions: Sequence[Decision], io: str) -> dict[int, str]:
    """A weight or input is low if all its readers are. Any other tensor takes its last maker's dtype."""
    dtypes = {}
    for root in graph.aliases:
        if may_be_stored_low(graph, root, io):
            is_weight = graph.values[root].origin is Origin.WEIGHT
            wanted = {
                reads_as(graph.ops[op], operand, decisions[op])
                for op, operand in reads_of(graph, root)
                if not (is_weight and decisions[op].kernel == PACKED)  # it has a copy of its own
            }
            dtypes[root] = wanted.pop() if len(wanted) == 1 else FP32
        else:
            makers = graph.makers(root)
            dtypes[root] = decisions[makers[-1]].result_dtype if makers else FP32
    return dtypes
