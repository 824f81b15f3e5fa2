"""The `native` target: the fastest plan in torch on this device."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

from torch import nn

from castplan.backends.torch import integers
from castplan.backends.torch.op_timing import OpTimer, cast_seconds, seconds_for_a_cold_byte
from castplan.core.costs import Costs, costs_of_no_gain, time_costs
from castplan.core.plan import Plan
from castplan.core.precisions import DEFAULT, FLOAT16, FLOAT16_WEIGHTS, FP32, FULL, UNIFORM, Precision, Scheme
from castplan.kernels.registry import KERNELS
from castplan.process.state import seeded
from castplan.programs.program import Inputs, Program
from castplan.search.backend import FP32_NAME, INTEGERS, Backend, integer_family
from castplan.search.calibration import Group
from castplan.search.integers import worth_measuring
from castplan.search.observe import Observed
from castplan.search.shapes import Shapes
from castplan.search.sites import Family, with_ties_settled

TIMING_SECONDS = 1.5
_SECOND_LOOK = 3  # A second look at a race times it for this many times as long.
_PACKED, _PREPACKED = "packed float16 weights", "prepacked FP32 weights"
_DECODING = 0.6  # The share of FP32's time that a decoding step takes with packed weights, since it waits for them.


class Native(Backend):
    effort = 1 / 3

    def families(self) -> Sequence[Family]:
        times = self._times
        has_own_kernels = any(self._timer.kernels.values())
        families = [self._family(_PACKED, None)] if has_own_kernels else []
        for dtype in self.dtypes:
            family = self._family(f"{dtype} kernels", dtype)
            if any(family.planner.plan().ops[op].dtype != FP32 for op in times.keys() - family.planner.forced):
                families.append(family)
        fast = [family.planner.policy.dtype for family in families if family.name != _PACKED]
        if self.integer_dtypes and (family := self._with_integers(fast[-1] if fast else None)).integers:
            families.append(family)
        return families

    def entrants(self, family: Family, plan: Plan) -> Mapping[str, Plan]:
        if family.name == INTEGERS:
            return super().entrants(family, plan)
        dtypes = sorted({plan.ops[op].dtype for op in family.costs} - {FP32})
        has_low_weights = any(decision.precision is FLOAT16_WEIGHTS for decision in plan.ops)
        name = f"{' and '.join(dtypes)} kernels" if dtypes else _PACKED if has_low_weights else _PREPACKED
        return {name: plan} if dtypes or plan.is_device_specific else {}

    def seconds(self, plans: Mapping[str, Plan], is_second_look: bool) -> Mapping[str, float]:
        if len(plans) == 1:
            return {FP32_NAME: 1.0}
        program, observed = self.program, self.judge.observed
        batches = typical_batches(observed)
        # With nothing lowered the result is a copy of the Python model, so that is the one to beat.
        original = None if plans[FP32_NAME].lowers_anything else program.original(borrows_weights=True)
        modules = {
            name: original if name == FP32_NAME and original is not None else program.build(observed.edits(plan))
            for name, plan in plans.items()
        }
        with seeded(program.device):
            calls = {name: calling_all(program, module, batches) for name, module in modules.items()}
            return self.bench.clock.compare(calls, TIMING_SECONDS * (_SECOND_LOOK if is_second_look else 1), rounds=7)

    def why_no_gain(self) -> str:
        if not self._times:
            return "The model has no matmul, convolution or attention to speed up."
        op, times = max(self._times.items(), key=lambda item: item[1][FULL])
        return (
            "No low kernel that the rules allow is faster than FP32 on this device once its casts are counted. "
            f"For the slowest op, {self.program.graph.ops[op].key}, {_compared(times)}."
        )

    @cached_property
    def _timer(self) -> OpTimer:
        rules = self.planner(self.dtypes[0], costs_of_no_gain(self.program.graph))

        def precisions(op: int) -> list[Precision]:
            may_pack = (
                op in self.program.layers and FLOAT16.name in self.dtypes and rules.may_round_weights(op, FLOAT16)
            )
            return [FULL, *(UNIFORM[dtype] for dtype in self.dtypes), *([FLOAT16_WEIGHTS] if may_pack else [])]

        with self.bench.progress.stage("timing kernels") as advance:
            timer = OpTimer(self.program, precisions, self.bench.clock, advance)
            for inputs in typical_batches(self.judge.observed):
                self.program.observe(inputs, timer)
        return timer

    @cached_property
    def _times(self) -> dict[int, dict[Precision, float]]:
        """Each op's time inside the whole model."""
        graph, timer, for_a_byte = self.program.graph, self._timer, self._seconds_for_a_byte

        def seconds(op: int, precision: Precision) -> float:
            elements = self.weights_read_by(op)
            alone = timer.seconds[op][precision] + for_a_byte * elements * (4 if precision.weights == FP32 else 2)
            if precision is not FLOAT16_WEIGHTS or op not in timer.with_few_rows:
                return alone
            # A model that reads a few rows at a time may well go on to decode, one row at a time.
            allowance = KERNELS[timer.kernels[op][precision]].few_rows_allowance or 1
            return min(alone / allowance, _DECODING * seconds(op, FULL) if graph.cache else math.inf)

        return {op: {precision: seconds(op, precision) for precision in times} for op, times in timer.seconds.items()}

    @cached_property
    def _seconds_for_a_byte(self) -> float:
        return seconds_for_a_cold_byte(self.profile, self.bench.clock)

    def _with_integers(self, dtype: str | None) -> Family:
        """The ops that keep floats may have `dtype`."""
        floats, shapes = self._family(INTEGERS, dtype), Shapes(self.judge.observed, self._seconds_for_a_byte)

        def costs_of(group: Group) -> dict[Scheme, float]:
            geometries = (layer.geometry for layer in group.layers.values())
            schemes = self.allowed(group, integers.available(self.program.device, geometries))
            if not schemes or not group.layers.keys() <= floats.costs.keys():
                return {}
            seconds = shapes.seconds(group, schemes, partial(integers.seconds, self.bench.clock))
            return worth_measuring(seconds, sum(min(floats.costs[op].values()) for op in group.layers))

        return integer_family(
            floats.planner, floats.costs, floats.byte_cost, self.integer_sites(floats.planner, costs_of)
        )

    def _family(self, name: str, dtype: str | None) -> Family:
        """With no `dtype`, all arithmetic is FP32. Among bfloat16, single ops may have float16."""
        graph, kernels = self.program.graph, self._timer.kernels
        any_cast, each_element = cast_seconds(dtype or FLOAT16.name, self.bench.clock)
        elements = self._timer.profile().elements
        casts = {value: any_cast + each_element * elements.get(value, 0) for value in range(len(graph.values))}
        may_mix = dtype not in (None, FLOAT16.name) and FLOAT16.name in self.dtypes
        float16 = self.planner(FLOAT16.name, costs_of_no_gain(graph)) if may_mix else None

        def costs_of(op: int) -> dict[Scheme, float]:
            node, times = graph.ops[op], self._times[op]
            found = {precision: times[precision] for precision in times if precision.arithmetic in (FP32, dtype)}
            if float16 and float16.may_switch_to(op):
                ends = (*(operand.value for operand in node.operands[:1]), *node.results)
                found[UNIFORM[FLOAT16.name]] = times[UNIFORM[FLOAT16.name]] + sum(casts[value] for value in ends)
            return {
                Scheme(precision, kernels[op].get(precision, DEFAULT)): seconds
                for precision, seconds in found.items()
                if seconds < math.inf
            }

        costs = {op: costs_of(op) for op in self._times}
        low_kernels = {op: kernels[op].get(UNIFORM[dtype], DEFAULT) for op in costs} if dtype else {}
        main = dtype or self.dtypes[0]
        planner = self.planner(main, self._placement(costs, casts, dtype), low_kernels=low_kernels)
        return Family(name, planner, costs, each_element / 6)

    def _placement(
        self, costs: Mapping[int, Mapping[Scheme, float]], casts: Mapping[int, float], dtype: str | None
    ) -> Costs:
        """An op is low only if that pays for its casts. The cut needs whole numbers, so these are nanoseconds."""
        graph = self.program.graph
        savings = {op: -_nanoseconds(math.inf) for op, node in enumerate(graph.ops) if node.rule.is_heavy}
        verdicts = dict.fromkeys(savings, "it did not run in the batch that was timed")
        for op, schemes in costs.items():
            settled = {scheme.precision: with_ties_settled(graph, op, scheme, cost) for scheme, cost in schemes.items()}
            if dtype and UNIFORM[dtype] in settled:
                otherwise = min(cost for precision, cost in settled.items() if precision.arithmetic == FP32)
                savings[op] = _nanoseconds(otherwise) - _nanoseconds(settled[UNIFORM[dtype]])
            verdicts[op] = _compared(self._times[op])
        return time_costs(graph, {value: _nanoseconds(cost) for value, cost in casts.items()}, savings, verdicts)


def typical_batches(observed: Observed) -> list[Inputs]:
    return [observed.batches[number] for number in observed.typical()]


def calling_all(program: Program, module: nn.Module, batches: Sequence[Inputs]) -> Callable[[], object]:
    calls = [program.call(module, inputs) for inputs in batches]
    return lambda: [call() for call in calls]


def _compared(times: Mapping[Precision, float]) -> str:
    speeds = (
        f"{precision.name} {times[FULL] / seconds:.2f}x"
        if seconds < math.inf
        else f"{precision.name} far slower or missing"
        for precision, seconds in times.items()
        if precision is not FULL
    )
    return f"speed against FP32: {', '.join(speeds)}"


def _nanoseconds(seconds: float) -> int:
    return int(min(seconds, 1e6) * 1e9) + 1
