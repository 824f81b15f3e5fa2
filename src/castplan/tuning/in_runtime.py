"""The targets for runtimes other than torch: the fastest file that holds the tolerance in that runtime."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from torch import nn

from castplan.base.errors import CastplanError, ToleranceError, figure
from castplan.base.log import caught, log
from castplan.base.scratch import Scratch
from castplan.formats.formats import FORMATS
from castplan.planning.costs import Costs, byte_costs, costs_of_lookups_alone, costs_of_no_gain
from castplan.planning.edits import edits
from castplan.planning.plan import Plan
from castplan.planning.planner import Offers, Planner
from castplan.planning.policy import Policy
from castplan.planning.precisions import FLOAT16, FLOAT16_WEIGHTS, FULL, LOW_FORMATS, UNIFORM, WIDENED, WIDENED_ONCE
from castplan.planning.rules import Kind
from castplan.runtimes.session import UnsupportedFileError, seconds_per_call
from castplan.runtimes.worker import RunError, Worker
from castplan.torchlib.episodes import part_to_time
from castplan.torchlib.program import OpFailure
from castplan.tuning.files import Files, OpenFile
from castplan.tuning.native import GAIN, calling_all, typical_batches
from castplan.tuning.op_timing import OpTimer
from castplan.tuning.search import AIM, Bench, Tuned, tune, verify

_BASELINE, _TORCH = "FP32", "torch"
_LOW_WEIGHTS = {WIDENED: "float16 weights", WIDENED_ONCE: "float16 weights, widened as they load"}
# A runtime that lowers everything by itself computes these in FP32 inside one fused kernel, between low tensors.
_FUSED_IN_FP32 = frozenset({Kind.SUM, Kind.EXPONENTIAL, Kind.DIVISION, Kind.SOFTMAX, Kind.NORM})
_WORTH_A_COMPILE = 1.15  # The gain on the heavy ops alone that makes a dtype worth trying in compiled code.
_TIMING_SECONDS, _TIMING_ROUNDS = 3.0, 6
_SECOND_LOOK = 6
_SEARCH_EFFORT = 1 / 3


def tune_in_runtime(policy: Policy, bench: Bench) -> Tuned:
    format = FORMATS[str(policy.goal.format)]
    with Worker() as worker, Scratch() as folder:
        files = Files(bench, format, worker, folder)
        try:
            return _Tuner(policy, replace(bench, judge=files), files).fastest()
        except RunError as error:
            raise CastplanError(
                f'The model\'s {format.name} file does not load and run ({error}). Try another target, or "generic".'
            ) from error


class _Tuner:
    def __init__(self, policy: Policy, bench: Bench, files: Files) -> None:
        self._policy, self._bench, self._files = policy, bench, files
        self._program, self._profile = files.observed.program, files.observed.profile
        self._dtypes = list(LOW_FORMATS) if policy.dtype == "auto" else [policy.dtype]
        self._found: dict[str, Tuned] = {}
        self._notes: list[str] = []

    def fastest(self) -> Tuned:
        graph = self._program.graph
        baseline = self._planner(self._dtypes[0], costs_of_no_gain(graph))
        self._found[_BASELINE] = self._checked_baseline(baseline)
        self._try_low_weights(baseline)
        # A decoder's step waits for its weights, not for arithmetic, and its fused layers cannot be pinned one by one.
        is_pointless = bool(graph.cache) and self._policy.goal.lowers_by_itself and self._policy.dtype == "auto"
        fast = [] if is_pointless else self._fast_dtypes()
        for dtype in fast:
            planner = self._planner(dtype, byte_costs(graph, self._profile))
            name = (
                f"{dtype} kernels" if self._computes_in(dtype) else f"{dtype} weights, with FP32 arithmetic on this CPU"
            )
            self._try(name, self._searched, replace(planner, offers=self._widening(baseline, WIDENED)))
            if self._policy.goal.lowers_by_itself and self._computes_in(dtype):
                everything = replace(planner.costs, required=frozenset(range(len(graph.ops))))
                default = replace(planner, costs=everything, waived=_FUSED_IN_FP32)
                self._try(f"{dtype} throughout", self._as_it_is, default)
        if not fast and not is_pointless:
            self._notes.append(
                f"{self._policy.goal.runtime} has no faster arithmetic than FP32's on this machine, so the file "
                "computes in FP32."
            )

        seconds = self._timed(1)
        if len(self._found) > 1 and self._winner(seconds) == _BASELINE:
            seconds = self._timed(_SECOND_LOOK)  # A slow spell of the machine should not double the size of the file.
        chosen = self._winner(seconds)
        log.info("One call takes %s, so %s is chosen.", seconds, chosen)
        return replace(
            self._found[chosen],
            notes=(*self._found[chosen].notes, *self._notes),
            speedups={name: seconds[_BASELINE] / seconds[name] for name in self._found if name != _BASELINE},
            chosen=chosen,
            converted=self._files.converted(self._found[chosen].plan),
            runtime=self._policy.goal.runtime,
            speedup_over_torch=seconds[_TORCH] / seconds[chosen] if _TORCH in seconds else None,
        )

    def _winner(self, seconds: Mapping[str, float]) -> str:
        smaller = [name for name in self._found if name in _LOW_WEIGHTS.values()]
        chosen = min(smaller, key=seconds.__getitem__, default=_BASELINE)
        chosen = chosen if seconds[_BASELINE] > self._policy.goal.smaller_may_lose * seconds[chosen] else _BASELINE
        for name in self._found:
            if name not in (_BASELINE, *smaller) and min(seconds[chosen], seconds[_BASELINE]) > GAIN * seconds[name]:
                chosen = name
        return chosen

    def _checked_baseline(self, planner: Planner) -> Tuned:
        plan, limit = planner.plan({}), self._policy.limit
        with self._bench.progress.stage("Checking the FP32 file"):
            verdict = self._files.verdict(plan, lambda: None, self._files.affordable())
        if verdict.error > limit:
            remedy = "Narrow force_low" if self._policy.force_low else "Check that the model draws no random numbers"
            raise ToleranceError(
                f"With every op in FP32 that can be, the {self._policy.goal.format} file's error is "
                f"{figure(verdict.error)}, above the tolerance {figure(limit)}. {remedy}, or raise the tolerance."
            )
        return Tuned(plan, verdict, held_out=())

    def _try_low_weights(self, baseline: Planner) -> None:
        """Weights that stay low in memory are faster on a few rows, and ones that are widened once on many."""
        planner = self._planner(
            FLOAT16.name, costs_of_lookups_alone(self._program.graph, self._profile, self._policy.goal.reads_low_cache)
        )
        for kernel, name in _LOW_WEIGHTS.items():
            if offers := self._widening(baseline, kernel):
                self._try(name, self._searched, replace(planner, offers=offers, searched=FLOAT16_WEIGHTS))

    def _widening(self, planner: Planner, kernel: str) -> Offers:
        is_allowed = kernel in self._policy.goal.kernels and FLOAT16.name in self._dtypes
        return planner.widening(kernel) if is_allowed else {}

    def _computes_in(self, dtype: str) -> bool:
        """Torch's kernels round as the plan says on any CPU. Other runtimes widen what they cannot compute in."""
        session = self._files.opened(self._found[_BASELINE].plan, self._program.entries[0]).session
        return session.runtime.is_torch or dtype in self._bench.clock.fast_dtypes(session.low_arithmetic)

    def _fast_dtypes(self) -> list[str]:
        """The dtypes whose arithmetic is worth a search and a file. One that the user names always is."""
        session = self._files.opened(self._found[_BASELINE].plan, self._program.entries[0]).session
        if self._policy.dtype not in ("auto", FLOAT16.name):
            return self._dtypes
        if not session.runtime.is_torch:
            return list(filter(self._computes_in, self._dtypes))
        precisions = [FULL, *(UNIFORM[dtype] for dtype in self._dtypes)]
        with self._bench.progress.stage("Timing kernels") as advance:
            timer = OpTimer(self._program, lambda _: precisions, self._bench.clock, advance)
            for inputs in typical_batches(self._files.observed):
                self._program.observe(inputs, timer)
        fp32, *lows = (sum(times[precision] for times in timer.seconds.values()) for precision in precisions)
        return [dtype for dtype, low in zip(self._dtypes, lows, strict=True) if fp32 > _WORTH_A_COMPILE * low]

    def _searched(self, planner: Planner) -> Tuned:
        return tune(planner, self._bench, effort=_SEARCH_EFFORT)

    def _as_it_is(self, planner: Planner) -> Tuned:
        """The plan with no pins. It must hold in torch too, since the result's module follows it there."""
        plan, limit = planner.plan({}), self._policy.limit
        emulated = self._files.worst(plan, range(len(self._files.observed.batches)), True, limit).error
        if emulated > limit:
            raise ToleranceError(f"Its error is {figure(emulated)} in torch.")
        verdict = verify(plan, self._files, self._bench.progress)
        if verdict.error > AIM * limit:
            raise ToleranceError(f"Its error is {figure(verdict.error)}, which leaves no room for new data.")
        return Tuned(plan, verdict, held_out=())

    def _try(self, name: str, tuner: Callable[[Planner], Tuned], planner: Planner) -> None:
        try:
            tuned = tuner(planner)
        except (ToleranceError, UnsupportedFileError, RunError, OpFailure) as error:
            caught("The candidate with %s is out.", name)
            self._notes.append(f"The file with {name} is not used. {error}")
        else:
            if tuned.plan.digest == self._found[_BASELINE].plan.digest:
                self._notes.append(f"No op holds the tolerance with {name}.")
            else:
                self._found[name] = tuned
        self._files.keep_only([each.plan for each in self._found.values()])

    def _timed(self, effort: int) -> dict[str, float]:
        """Each candidate's files and the FP32 model in torch, on a batch of median work for each entry."""
        observed, plans = self._files.observed, {name: each.plan for name, each in self._found.items()}
        files = {
            name: {each: self._files.opened(plan, each) for each in observed.by_entry} for name, plan in plans.items()
        }
        fitting = (
            n for n, batch in enumerate(observed.facts) if all(n in own[batch.entry].cases for own in files.values())
        )
        numbers = observed.typical(set(fitting))

        def seconds_in(own: Mapping[str, OpenFile]) -> float:
            return sum(own[observed.facts[number].entry].seconds(number) for number in numbers)

        timers = {name: partial(seconds_in, own) for name, own in files.items()}
        if self._program.is_torch:
            batches = [part_to_time(observed.batches[number]) for number in numbers]
            in_torch = calling_all(self._program, self._fp32_model(plans[_BASELINE]), batches)
            timers[_TORCH] = partial(seconds_per_call, partial(self._bench.clock.once, in_torch))
        with self._bench.progress.stage("Timing the files"):
            seconds = effort * _TIMING_SECONDS if len(files) > 1 else 0
            return self._bench.clock.compare_timers(timers, seconds, _TIMING_ROUNDS + effort)

    def _fp32_model(self, baseline: Plan) -> nn.Module:
        original = self._program.original()
        return self._program.build(edits(self._program.graph, baseline)) if original is None else original

    def _planner(self, dtype: str, costs: Costs) -> Planner:
        program = self._program
        return Planner(program.graph, self._profile, replace(self._policy, dtype=dtype), program.fingerprints, costs)
