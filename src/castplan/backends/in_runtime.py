"""The targets for runtimes other than torch: the fastest file that holds the tolerance in that runtime."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from itertools import filterfalse
from typing import Any

from torch import nn

from castplan.backends.files import Files
from castplan.backends.runtimes import Session
from castplan.backends.torch.native import calling_all, typical_batches
from castplan.backends.torch.op_timing import OpTimer, seconds_for_a_cold_byte
from castplan.backends.writing.formats import FORMATS
from castplan.base.errors import CastplanError
from castplan.core.costs import byte_costs, costs_of_lookups_alone, costs_of_no_gain
from castplan.core.edits import edits
from castplan.core.plan import Plan
from castplan.core.planner import Planner
from castplan.core.policy import Policy
from castplan.core.precisions import (
    BFLOAT16,
    BYTE_CACHE,
    EXACT,
    FLOAT16,
    FLOAT16_WEIGHTS,
    FP32,
    FULL,
    LOW_FORMATS,
    UNIFORM,
    WIDENED,
    WIDENED_ONCE,
    Scheme,
)
from castplan.core.rules import Kind
from castplan.inputs.episodes import part_to_time
from castplan.programs.program import Converted
from castplan.search.backend import INTEGERS, TORCH_NAME, Backend, Bench, Timing, Tuned, integer_family
from castplan.search.calibration import Group
from castplan.search.integers import worth_measuring
from castplan.search.shapes import Shapes
from castplan.search.sites import Family
from castplan.worker.process import RunError
from castplan.worker.session import seconds_per_call

_LOW_WEIGHTS, _WIDENED_ONCE = "float16 weights", "float16 weights, widened as they load"
# A runtime that lowers everything by itself computes these in FP32 inside one fused kernel, between low tensors.
_FUSED_IN_FP32 = frozenset({Kind.SUM, Kind.EXPONENTIAL, Kind.DIVISION, Kind.SOFTMAX, Kind.NORM})
_IN_BFLOAT16 = Scheme(UNIFORM[BFLOAT16.name])
_WORTH_A_COMPILE = 1.15  # The gain on the heavy ops alone that makes a dtype worth trying in compiled code.
_WORTH_A_BYTE_CACHE = 0.05  # The bytes that it spares a step, as a share of the weights'.
_TIMING_SECONDS, _TIMING_ROUNDS = 2.5, 3
_SECOND_LOOK = 6  # A second look at a race times it for this many times as long.
LARGEST_IN_A_RACE = 4 << 30  # In bytes of FP32 weights. A runtime holds up to twice as much while it runs them.
_NO_RACE = "The model is too large to run in FP32 beside the result, so the plan goes by the times of its layers alone."
# The ops are weighed against each other by their work, at these nominal rates. The race then times whole files.
_FLOPS_A_SECOND, _BYTES_A_SECOND, _LOW_SPEED = 1e11, 1e10, 2


def has_race(policy: Policy, fp32_bytes: int, generates: bool) -> bool:
    """Whether whole files are timed against each other. For a large decoder, the times of its layers choose instead."""
    has_low_weights = WIDENED in policy.goal.kernels and policy.dtype != BFLOAT16.name
    return fp32_bytes <= LARGEST_IN_A_RACE or not (generates and has_low_weights)


class InRuntime(Backend):
    effort = 1 / 3
    checks = 5  # Most of them write a file.

    def __init__(self, policy: Policy, bench: Bench) -> None:
        super().__init__(policy, bench)
        self.judge = self._files = Files(bench, FORMATS[str(policy.goal.format)])
        self.runtime = policy.goal.runtime
        self.twin_of_fp32 = (
            _WIDENED_ONCE if WIDENED_ONCE in policy.goal.kernels and FLOAT16.name in self.dtypes else None
        )
        self._timings: dict[bytes, Timing] = {}
        self.has_race = has_race(policy, self.program.weight_bytes(None), generates=bool(self.program.graph.cache))
        self.notes += [] if self.has_race else [_NO_RACE]

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self._files.in_workers():
                yield
        except RunError as error:
            raise CastplanError(
                f"The model's {self.policy.goal.format} file does not load and run ({error}). Try another target, or "
                '"generic".'
            ) from error

    def families(self) -> Iterator[Family]:
        """With no race, the first that fits is taken. The integer family can give each layer float16 weights too."""
        if self.has_race:
            yield from self._float_families()
        family = self._with_integers() if self.integer_dtypes else None
        if not self.has_race and not (family and family.integers and not family.is_for_size_alone):
            yield next(self._float_families())
        if family and family.integers:
            yield family

    def _float_families(self) -> Iterator[Family]:
        graph, goal = self.program.graph, self.policy.goal
        if WIDENED in goal.kernels and FLOAT16.name in self.dtypes:
            planner = self.planner(FLOAT16.name, costs_of_lookups_alone(graph, self.profile, goal.reads_low_cache))
            yield self._family(_LOW_WEIGHTS, planner, is_low=False)
        for dtype in self._fast_dtypes:
            name = (
                f"{dtype} kernels" if self._computes_in(dtype) else f"{dtype} weights, with FP32 arithmetic on this CPU"
            )
            yield self._family(name, self.planner(dtype, byte_costs(graph, self.profile)), is_low=True)

    def entrants(self, family: Family, plan: Plan) -> Mapping[str, Plan]:
        """Weights that stay low in memory are faster on a few rows, and ones that are widened once on many."""
        plans = dict(super().entrants(family, plan))
        if self._may_gain_by_byte_cache(plan):
            plans |= {f"{name}, with an int8 cache": replace(plan, cache=BYTE_CACHE) for name in plans}
        if family.name == _LOW_WEIGHTS and WIDENED_ONCE in self.policy.goal.kernels and self.has_race:
            once = tuple(replace(op, kernel=WIDENED_ONCE) if op.kernel == WIDENED else op for op in plan.ops)
            plans[_WIDENED_ONCE] = replace(plan, ops=once)
        return plans

    def _may_gain_by_byte_cache(self, plan: Plan) -> bool:
        """A step reads all the weights and the whole cache, so int8 gains only on long prompts or many rows."""
        is_allowed = self.policy.goal.has_byte_cache and BYTE_CACHE in self.integer_dtypes
        if not (is_allowed and self.has_race) or plan.cache not in LOW_FORMATS or plan.policy.tolerance is None:
            return False
        elements = sum(self.profile.elements.get(present, 0) for _, present in self.program.graph.cache)
        return elements / self.profile.runs >= _WORTH_A_BYTE_CACHE * self.size_of(plan)

    def stock_plans(self) -> Mapping[str, Plan]:
        graph, plans = self.program.graph, {}
        are_wanted = self.policy.goal.lowers_by_itself and self.has_race
        for dtype in filter(self._computes_in, self._fast_dtypes if are_wanted else ()):
            everything = replace(byte_costs(graph, self.profile), required=frozenset(range(len(graph.ops))))
            plans[f"{dtype} throughout"] = self.planner(dtype, everything, waived=_FUSED_IN_FP32).plan()
        return plans

    def seconds(self, plans: Mapping[str, Plan], is_second_look: bool) -> Mapping[str, float]:
        """Each plan's time in its file, on a batch of median work for each entry."""
        observed, files, clock = self.judge.observed, self._files, self.bench.clock
        effort = _SECOND_LOOK if is_second_look else 1
        takeable = (n for n in range(len(observed.facts)) if all(files.takes(plan, n) for plan in plans.values()))
        numbers, seconds = observed.typical(set(takeable)), dict[str, float]()

        def seconds_in(plan: Plan) -> float:
            return sum(files.opened(plan, observed.facts[number].entry).seconds(number) for number in numbers)

        # Plans that cannot be open together are timed one by one, starting with the last, whose file is still open.
        heats = [[name] for name in reversed([*plans])] if files.opens_one_plan else [[*plans]]
        for names in heats:
            timers = {name: partial(seconds_in, plans[name]) for name in names}
            least = effort * _TIMING_SECONDS if len(names) > 1 else 0
            seconds |= clock.compare_timers(timers, least, _TIMING_ROUNDS + effort)
            self._timings |= {plans[name].digest: self._timing(plans[name], numbers[0]) for name in names}
        if self.program.is_torch and self.has_race:  # Torch's time decides nothing, so one round will do.
            batches = [part_to_time(observed.batches[number]) for number in numbers]
            in_torch = partial(clock.once, calling_all(self.program, self._fp32_model(), batches))
            seconds |= clock.compare_timers({TORCH_NAME: partial(seconds_per_call, in_torch)}, 0, 1)
        return seconds

    def as_reported(self, tuned: Tuned) -> Tuned:
        return replace(tuned, drafts=self._files.verified(tuned.plan))

    def timing(self, plan: Plan, seconds: float) -> Timing:
        return replace(self._timings[plan.digest], seconds=seconds)

    def _timing(self, plan: Plan, batch: int) -> Timing:
        """The pace and the memory for the report. They are measured during the race, while the file is open."""
        file = self._files.opened(plan, self.judge.observed.facts[batch].entry)
        generation = file.cases[batch].to_time
        prompt, steps = file.session.pace(generation) if generation else (None, None)
        return Timing(0, prompt, steps, file.session.memory())

    def size_of(self, plan: Plan) -> int:
        """The plan's bytes, with those that this runtime stores beside each integer layer's weights."""
        groups = self.judge.observed.calibration.groups if plan.integer_dtypes else ()
        layers = ((plan.ops[op].precision, group.shapes[group.names[op]][0]) for group in groups for op in group.layers)
        return super().size_of(plan) + sum(self._integers.bytes_besides(*layer) for layer in layers)

    @cached_property
    def _integers(self) -> Any:
        """The backend's module `integers`."""
        return import_module(f"castplan.backends.{FORMATS[str(self.policy.goal.format)].backend}.integers")

    def converted(self, plan: Plan) -> Converted | None:
        return self._files.converted(plan)

    def keep_only(self, plans: Sequence[Plan]) -> None:
        self._files.keep_only(plans)

    def _family(self, name: str, planner: Planner, is_low: bool, widening: str = WIDENED) -> Family:
        def seconds(op: int, scheme: Scheme) -> float:
            reading = 4 * self.weights_read_by(op) / _BYTES_A_SECOND
            in_fp32 = (1 + self.profile.flops[op]) / self.profile.runs / _FLOPS_A_SECOND + reading
            return in_fp32 if scheme.precision.arithmetic == FP32 else in_fp32 / _LOW_SPEED

        offered = self.schemes(planner, is_low, widening if widening in self.policy.goal.kernels else None)
        costs = {op: {scheme: seconds(op, scheme) for scheme in schemes} for op, schemes in offered.items()}
        return Family(name, planner, costs, 1 / _BYTES_A_SECOND)

    def _with_integers(self) -> Family:
        """The layers that stay floats have the way of widening that suits them all best, or else bfloat16."""
        from castplan.backends.site_timing import SiteTimer  # It needs the onnx extra.

        goal, clock, runtime = self.policy.goal, self.bench.clock, self._integers
        # Each scheme takes time to measure, and fewer scales pay only where a step waits for its weights.
        for_linear_layers = runtime.FOR_DECODERS if self.program.graph.cache else runtime.FOR_LINEAR_LAYERS
        self.notes += filter(None, map(runtime.why_missing, for_linear_layers))
        widening = [Scheme(FLOAT16_WEIGHTS, kernel) for kernel in runtime.WIDENING]
        shapes = Shapes(self.judge.observed, seconds_for_a_cold_byte(self.profile, clock))
        timer, times = SiteTimer(runtime, self._files.sample_opened, clock), dict[Group, dict[Scheme, float]]()

        def costs_of(group: Group) -> dict[Scheme, float]:
            offered = runtime.FOR_CONVOLUTIONS if group.is_convolution else for_linear_layers
            if not (schemes := self.allowed(group, filterfalse(runtime.why_missing, offered))):
                return {}
            floats = [*widening, *([_IN_BFLOAT16] if self._may_have_bfloat16.issuperset(group.layers) else [])]
            seconds = times[group] = shapes.seconds(group, [*floats, *schemes], timer.seconds)
            advance()
            return worth_measuring(
                {scheme: seconds[scheme] for scheme in schemes}, min(map(seconds.__getitem__, widening))
            )

        planner = self.planner(
            FLOAT16.name, costs_of_lookups_alone(self.program.graph, self.profile, goal.reads_low_cache)
        )
        with self.bench.progress.stage("timing kernels") as advance:
            sites = self.integer_sites(planner, costs_of)
        widened = min(widening, key=lambda scheme: sum(seconds[scheme] for seconds in times.values()))
        costs = dict(self._family(INTEGERS, planner, is_low=False, widening=widened.kernel).costs)
        for group, seconds in times.items():
            as_floats = {EXACT: max(seconds[widening[-1]], seconds[widened])}
            as_floats |= {scheme: seconds[scheme] for scheme in (widened, _IN_BFLOAT16) if scheme in seconds}
            for op in group.layers:
                costs[op] = {scheme: total / len(group.layers) for scheme, total in as_floats.items()}
        return integer_family(planner, costs, 1 / _BYTES_A_SECOND, sites)

    @cached_property
    def _may_have_bfloat16(self) -> set[int]:
        """The layers that may compute in bfloat16 between FP32 tensors. Such a plan shares the FP32 plan's export."""
        if not self.policy.goal.lowers_by_itself or BFLOAT16.name not in filter(self._computes_in, self._fast_dtypes):
            return set()
        rules = self.planner(BFLOAT16.name, costs_of_no_gain(self.program.graph))
        return set(filter(rules.may_switch_to, self.program.encodable))

    @cached_property
    def _fast_dtypes(self) -> list[str]:
        """The dtypes whose arithmetic is worth a search and a file. One that the user names always is."""
        # A decoder's step waits for its weights, not for arithmetic, and its fused layers cannot be pinned one by one.
        if self.program.graph.cache and self.policy.goal.lowers_by_itself and self.policy.dtype == "auto":
            return []
        if self.policy.dtype not in ("auto", FLOAT16.name):
            return self.dtypes
        fast = self._fast_in_torch() if self._session.runtime.is_torch else list(filter(self._computes_in, self.dtypes))
        if not fast:
            self.notes.append(
                f"{self.runtime} has no faster arithmetic than FP32's on this machine, so the file computes in FP32."
            )
        return fast

    def _fast_in_torch(self) -> list[str]:
        precisions = [FULL, *(UNIFORM[dtype] for dtype in self.dtypes)]
        with self.bench.progress.stage("timing kernels") as advance:
            timer = OpTimer(self.program, lambda _: precisions, self.bench.clock, advance)
            for inputs in typical_batches(self.judge.observed):
                self.program.observe(inputs, timer)
        fp32, *lows = (sum(times[precision] for times in timer.seconds.values()) for precision in precisions)
        return [dtype for dtype, low in zip(self.dtypes, lows, strict=True) if fp32 > _WORTH_A_COMPILE * low]

    def _computes_in(self, dtype: str) -> bool:
        """Torch's kernels round as the plan says on any CPU. Other runtimes widen what they cannot compute in."""
        return dtype in self._arithmetic

    @cached_property
    def _arithmetic(self) -> Sequence[str]:
        session = self._session
        return self.dtypes if session.runtime.is_torch else self.bench.clock.fast_dtypes(session.low_arithmetic)

    @property
    def _session(self) -> Session:
        """Any open file can speak for the runtime."""
        return self._files.any_session() or self._files.opened(self.fp32_plan, self.program.entries[0]).session

    def _fp32_model(self) -> nn.Module:
        original = self.program.original(borrows_weights=True)
        return self.program.build(edits(self.program.graph, self.fp32_plan)) if original is None else original
