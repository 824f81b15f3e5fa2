"""The `generic` target: the smallest model that holds the tolerance."""

from collections.abc import Sequence

from castplan.core.costs import byte_costs, costs_of_lookups_alone
from castplan.core.graph import Origin
from castplan.core.precisions import EXACT, FLOAT16, FP32, WIDENED, Scheme
from castplan.search.backend import INTEGERS, Backend
from castplan.search.calibration import Group
from castplan.search.sites import Family

# Activations take no room in a file. They count a little, so that among weights of one size the busiest op is favoured.
_FOR_ACTIVATIONS = 0.05
_LARGE = 1 << 20  # An op with so many weights that needs FP32 arithmetic may still store them in float16.


class Generic(Backend):
    def families(self) -> Sequence[Family]:
        if self.integer_dtypes:
            return [self._with_integers()]
        planner = self.planner(self.dtypes[0], byte_costs(self.program.graph, self.profile))
        costs = {
            op: {
                scheme: self._bytes(op, scheme) for scheme in schemes if scheme.kernel != WIDENED or self._may_widen(op)
            }
            for op, schemes in self.schemes(planner, is_low=True, widening=WIDENED).items()
        }
        return [Family(planner.policy.dtype, planner, costs, _FOR_ACTIVATIONS)]

    def _with_integers(self) -> Family:
        """Only weights are rounded, so that the file gives one answer in every runtime."""

        def costs_of(group: Group) -> dict[Scheme, float]:
            schemes = self.allowed(group, map(Scheme, self.policy.goal.integers))
            moved = sum(self._bytes(op, EXACT) - 4 * group.shapes[group.names[op]].numel() for op in group.layers)
            return {scheme: group.bytes_as(scheme.precision) + moved for scheme in schemes}

        planner = self.planner(FLOAT16.name, costs_of_lookups_alone(self.program.graph, self.profile, low_cache=False))
        offered = self.schemes(planner, is_low=False, widening=WIDENED)
        costs = {op: {scheme: self._bytes(op, scheme) for scheme in schemes} for op, schemes in offered.items()}
        return Family(INTEGERS, planner, costs, _FOR_ACTIVATIONS, self.integer_sites(planner, costs_of))

    def _may_widen(self, op: int) -> bool:
        """Whether an op may store float16 weights and compute in FP32, which costs a cast of them in each call.

        That pays for a large weight, and in a model that is called many times, where errors build up.
        """
        graph = self.program.graph
        weights = (graph.values[operand.value].root for operand in graph.weights_of(graph.ops[op]))
        has_large_weight = any(self.profile.weights.get(root, 0) >= _LARGE for root in weights)
        return has_large_weight or self.judge.observed.most_calls > 1

    def _bytes(self, op: int, scheme: Scheme) -> float:
        graph, profile, precision = self.program.graph, self.profile, scheme.precision
        values = (*(operand.value for operand in graph.ops[op].operands), *graph.ops[op].results)
        weights = sum(profile.weights.get(graph.values[value].root, 0) for value in values)
        activations = sum(
            profile.elements.get(value, 0) for value in values if graph.origin(value) is not Origin.WEIGHT
        )
        moved = _FOR_ACTIVATIONS * (1 + activations / profile.runs)
        return weights * (4 if precision.weights == FP32 else 2) + moved * (4 if precision.arithmetic == FP32 else 2)
