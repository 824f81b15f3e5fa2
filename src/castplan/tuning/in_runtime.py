"""The targets for runtimes other than torch: the fastest file that holds the tolerance in that runtime."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from castplan.base.errors import CastplanError, ToleranceError, figure
from castplan.base.log import caught, log
from castplan.formats.formats import FORMATS
from castplan.planning.costs import Costs, byte_costs, costs_of_lookups_alone, costs_of_no_gain
from castplan.planning.edits import edits
from castplan.planning.plan import Plan
from castplan.planning.planner import Offers, Planner
from castplan.planning.policy import Policy
from castplan.planning.precisions import FLOAT16, FLOAT16_WEIGHTS, FULL, LOW_FORMATS, UNIFORM, WIDENED
from castplan.runtimes.session import UnsupportedFileError, seconds_per_call
from castplan.runtimes.worker import RunError, Worker
from castplan.tuning.files import Files
from castplan.tuning.native import GAIN, typical_batch
from castplan.tuning.op_timing import OpTimer
from castplan.tuning.search import Bench, Tuned, tune

_BASELINE, _LOW_WEIGHTS, _TORCH = "FP32", "float16 weights", "torch"
# A runtime that widens the weights as it loads them runs the very same code, so a smaller loss than this is noise.
_SMALLER_MAY_LOSE = 0.93
_WORTH_A_COMPILE = 1.15  # The gain on the heavy ops alone that makes a dtype worth trying in compiled code.
_TIMING_SECONDS, _TIMING_ROUNDS = 3.0, 7
_SEARCH_EFFORT = 1 / 3


def tune_in_runtime(policy: Policy, bench: Bench) -> Tuned:
    format = FORMATS[str(policy.goal.format)]
    with Worker() as worker, tempfile.TemporaryDirectory(prefix="castplan-") as folder:
        files = Files(bench, format, worker, Path(folder))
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
        offers = self._widening(baseline)
        if offers:
            planner = self._planner(FLOAT16.name, costs_of_lookups_alone(graph, self._profile))
            self._try(_LOW_WEIGHTS, replace(planner, offers=offers, searched=FLOAT16_WEIGHTS))
        fast = self._fast_dtypes()
        for dtype in fast:
            self._try(
                f"{dtype} kernels", replace(self._planner(dtype, byte_costs(graph, self._profile)), offers=offers)
            )
        if not fast:
            self._notes.append(
                f"{self._policy.goal.runtime} has no faster arithmetic than FP32's on this machine, so the file "
                "computes in FP32."
            )

        seconds = self._timed()
        chosen = _BASELINE
        for name in list(self._found)[1:]:
            margin = _SMALLER_MAY_LOSE if name == _LOW_WEIGHTS else GAIN
            chosen = name if seconds[chosen] > margin * seconds[name] else chosen
        log.info("One call takes %s, so %s is chosen.", seconds, chosen)
        return replace(
            self._found[chosen],
            notes=(*self._found[chosen].notes, *self._notes),
            speedups={name: seconds[_BASELINE] / seconds[name] for name in self._found if name != _BASELINE},
            chosen=chosen,
            runtime=self._policy.goal.runtime,
            speedup_over_torch=seconds[_TORCH] / seconds[chosen],
        )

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

    def _widening(self, planner: Planner) -> Offers:
        """Float16 weights for each heavy op that has weights and may round them."""
        graph = self._program.graph
        if WIDENED not in self._policy.goal.kernels or FLOAT16.name not in self._dtypes:
            return {}
        return {
            number: {FLOAT16_WEIGHTS: WIDENED}
            for number, op in enumerate(graph.ops)
            if op.rule.is_heavy and number in self._profile.flops and planner.may_round_weights(number, FLOAT16)
            if any(operand.role.is_data for operand in graph.weights_of(op))
        }

    def _fast_dtypes(self) -> list[str]:
        """The dtypes whose arithmetic is worth a search and a file. One that the user names always is."""
        session = self._files.opened(self._found[_BASELINE].plan).session
        if self._policy.dtype not in ("auto", FLOAT16.name):
            return self._dtypes
        if not session.runtime.is_torch:
            return [dtype for dtype in self._dtypes if dtype in self._bench.clock.fast_dtypes(session.low_arithmetic)]
        precisions = [FULL, *(UNIFORM[dtype] for dtype in self._dtypes)]
        with self._bench.progress.stage("Timing kernels") as advance:
            timer = OpTimer(self._program, lambda _: precisions, self._bench.clock, advance)
            self._program.observe(typical_batch(self._files.observed), timer)
        fp32, *lows = (sum(times[precision] for times in timer.seconds.values()) for precision in precisions)
        return [dtype for dtype, low in zip(self._dtypes, lows, strict=True) if fp32 > _WORTH_A_COMPILE * low]

    def _try(self, name: str, planner: Planner) -> None:
        try:
            tuned = tune(planner, self._bench, effort=_SEARCH_EFFORT)
        except (ToleranceError, UnsupportedFileError, RunError) as error:
            caught("The candidate with %s is out.", name)
            self._notes.append(f"The file with {name} is not used. {error}")
        else:
            if tuned.plan.digest == self._found[_BASELINE].plan.digest:
                self._notes.append(f"No op holds the tolerance with {name}.")
            else:
                self._found[name] = tuned
        self._files.keep_only([each.plan for each in self._found.values()])

    def _timed(self) -> dict[str, float]:
        """Each candidate's file and the FP32 model in torch, on a batch of median work."""
        observed, plans = self._files.observed, {name: each.plan for name, each in self._found.items()}
        files = {name: self._files.opened(plan) for name, plan in plans.items()}
        numbers = [n for n in self._files.affordable() if all(n in file.calls for file in files.values())]
        number = sorted(numbers, key=lambda number: observed.facts[number].flops)[len(numbers) // 2]
        timers = {name: partial(file.session.time, file.calls[number].batch) for name, file in files.items()}
        in_torch = self._program.call(self._fp32_model(plans[_BASELINE]), observed.batches[number])
        timers[_TORCH] = partial(seconds_per_call, partial(self._bench.clock.once, in_torch))
        with self._bench.progress.stage("Timing the files"):
            return self._bench.clock.compare_timers(timers, _TIMING_SECONDS if len(files) > 1 else 0, _TIMING_ROUNDS)

    def _fp32_model(self, baseline: Plan) -> nn.Module:
        original = self._program.original()
        return self._program.build(edits(self._program.graph, baseline)) if original is None else original

    def _planner(self, dtype: str, costs: Costs) -> Planner:
        program = self._program
        return Planner(program.graph, self._profile, replace(self._policy, dtype=dtype), program.fingerprints, costs)
