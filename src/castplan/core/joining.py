"""One graph for several entries of a model, in which they share their weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from castplan.core.edits import Edits
from castplan.core.graph import Graph, Op, Origin, Value


@dataclass(frozen=True)
class Part:
    """Where one entry's own graph lies in the joined one."""

    values: tuple[int, ...]
    ops: range

    def edits(self, whole: Edits) -> Edits:
        own = slice(self.ops.start, self.ops.stop)
        homes, scaled, results = (
            {number: mapping[value] for number, value in enumerate(self.values) if value in mapping}
            for mapping in (whole.homes, whole.scaled_weights, whole.results)
        )
        encoded = {op - self.ops.start: weight for op, weight in whole.encoded.items() if op in self.ops}
        plan = replace(whole.plan, ops=whole.plan.ops[own])
        return Edits(plan, whole.reads[own], homes, scaled, results, encoded)  # type: ignore[arg-type]


def joined(graphs: Sequence[Graph]) -> tuple[Graph, list[Part]]:
    """Weights of one name are one value. An op's ordinal counts on from the entries before it."""
    values: list[Value] = []
    ops: list[Op] = []
    outputs: list[int] = []
    weights: dict[str, int] = {}
    earlier: Counter[tuple[str, str]] = Counter()
    parts = []
    for graph in graphs:
        places: list[int] = []
        for number, value in enumerate(graph.values):
            is_weight = value.origin is Origin.WEIGHT
            places.append(weights.setdefault(value.name, len(values)) if is_weight else len(values))
            if places[number] == len(values):
                values.append(replace(value, root=places[value.root]))
        parts.append(Part(tuple(places), range(len(ops), len(ops) + len(graph.ops))))
        ops += [_moved(op, places, earlier[op.key[:2]]) for op in graph.ops]
        earlier.update(op.key[:2] for op in graph.ops)
        outputs += [places[value] for value in graph.outputs]
    classes = {path: names for graph in graphs for path, names in graph.classes.items()}
    return Graph(tuple(values), tuple(ops), tuple(outputs), classes), parts


def _moved(op: Op, places: Sequence[int], earlier: int) -> Op:
    return replace(
        op,
        key=op.key._replace(ordinal=earlier + op.key.ordinal),
        operands=tuple(operand._replace(value=places[operand.value]) for operand in op.operands),
        results=tuple(places[value] for value in op.results),
        writes=tuple(places[root] for root in op.writes),
    )
