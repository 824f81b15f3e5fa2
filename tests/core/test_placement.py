import itertools
import random

import pytest

from castplan.core.costs import byte_costs
from castplan.core.graph import Graph, Op, Operand, OpKey, Origin, Profile, Value
from castplan.core.placement import HIGH, LOW, Problem, place
from castplan.core.plan import Fingerprints
from castplan.core.planner import Planner
from castplan.core.policy import Policy
from castplan.ops.aten import classified


def subsets(items):
    return [set(chosen) for size in range(len(items) + 1) for chosen in itertools.combinations(items, size)]


@pytest.mark.parametrize("seed", range(10))
def test_cut_equals_brute_force(seed):
    rng = random.Random(seed)
    for _ in range(40):
        variables = list(range(rng.randint(2, 8)))
        problem = Problem(
            {variable: rng.randint(-4, 6) for variable in variables},
            [(frozenset(rng.sample([*variables, LOW, HIGH], rng.randint(2, 4))), rng.randint(1, 8)) for _ in range(8)],
            [(rng.choice(variables), rng.choice([*variables, LOW, HIGH])) for _ in range(rng.randint(0, 2))],
        )

        def cost(chosen, problem=problem):
            low = {LOW, *chosen}
            if any(first in low and second not in low for first, second in problem.requires):
                return float("inf")
            casts = sum(price for members, price in problem.casts if members & low and members - low)
            return casts - sum(problem.savings[variable] for variable in chosen)

        assert place(problem) == min(subsets(variables), key=lambda chosen: (cost(chosen), len(chosen)))


def random_graph(rng):
    values = [Value("x", Origin.INPUT, 0), Value("w", Origin.WEIGHT, 1), Value("v", Origin.WEIGHT, 2)]
    ops = []
    for ordinal in range(rng.randint(3, 10)):
        name = rng.choice(["aten::mm", "aten::exp", "aten::add", "aten::add", "aten::mul", "aten::maximum"])
        operands = tuple(Operand(rng.randrange(len(values)), side) for side in ("self", "other"))
        ops.append(classified(Op(OpKey("", name, ordinal), operands, (len(values),))))
        values.append(Value(f"t{ordinal}", Origin.COMPUTED, len(values)))
        if rng.random() < 0.3:
            values.append(Value(f"view{ordinal}", Origin.COMPUTED, rng.choice(values).root))
    graph = Graph(tuple(values), tuple(ops), (ops[-1].results[0],), {})
    sizes = {value: rng.choice([1, 10, 100, 1000]) for value in range(len(values))}
    return graph, Profile(dict.fromkeys(sizes, 1.5), frozenset(), sizes, dict.fromkeys(range(len(ops)), 0))


def bytes_cast_and_moved(graph, sizes, low):
    """Counted straight from the graph, with none of the planner's code."""
    wanted = {value: set() for value in sizes}
    total = 0
    for index, op in enumerate(graph.ops):
        for operand in op.operands:
            wanted[operand.value].add(index in low)
        touched = [*(operand.value for operand in op.operands), *op.results]
        total += sum(sizes[value] for value in touched) * (2 if index in low else 4)
    wanted[graph.outputs[0]].add(False)

    is_low = {0: False} | {op.results[0]: index in low for index, op in enumerate(graph.ops)}
    for weight in (1, 2):
        is_low[weight] = all(want for v, value in enumerate(graph.values) if value.root == weight for want in wanted[v])
        total += sizes[weight] * (2 if is_low[weight] else 4)
    return total + sum(6 * sizes[v] for v, value in enumerate(graph.values) if wanted[v] - {is_low[value.root]})


@pytest.mark.parametrize("seed", range(10))
def test_plan_equals_brute_force_on_random_graphs(seed):
    rng = random.Random(seed)
    for _ in range(30):
        graph, profile = random_graph(rng)
        planner = Planner(graph, profile, Policy("float16"), Fingerprints("", "", ""), byte_costs(graph, profile))
        planned = {index for index, decision in enumerate(planner.plan({}).ops) if decision.lowered}

        heavy = {index for index, op in enumerate(graph.ops) if op.key.name == "aten::mm"}
        free = [index for index, op in enumerate(graph.ops) if op.key.name not in ("aten::mm", "aten::exp")]
        costs = [
            (bytes_cast_and_moved(graph, profile.elements, heavy | each), len(each), each) for each in subsets(free)
        ]
        assert planned == heavy | min(costs, key=lambda cost: cost[:2])[2]
