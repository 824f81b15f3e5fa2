"""A model that is captured and observed, and so gives a verified result for any budget."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from castplan.api.saving import Expected
from castplan.backends.targets import backend_for, check_saved
from castplan.backends.torch.compiling import try_compiling
from castplan.backends.writing.job import BATCHES_FOR_SAVING
from castplan.base.errors import CastplanError
from castplan.base.progress import Progress
from castplan.capture.generation.program import GenerationProgram
from castplan.core.plan import Plan
from castplan.core.policy import Policy
from castplan.eager.serving import serve
from castplan.eager.training.step import evaluating
from castplan.metrics.distances import check_enough_rows
from castplan.metrics.outputs import Metric, check_fits, difference, overall, rows_in
from castplan.process.state import SAME
from castplan.process.timing import Clock
from castplan.programs.program import Captured, Converted
from castplan.report.details import Details, Measured, NotMeasured
from castplan.report.explaining import title_of
from castplan.report.report import Report
from castplan.report.summary import op_ranges, report_of
from castplan.search.backend import Bench, Tuned
from castplan.search.gradients import GradientJudge
from castplan.search.judge import Judge, Verdict
from castplan.search.objectives import output_error
from castplan.search.observe import Observed
from castplan.search.training import tune_gradients
from castplan.search.tuner import Tuner
from castplan.weights.encoder import Encoded
from castplan.weights.store import writes_to

_BATCHES_FOR_SAVING_ROWS = 64  # A share of rows means little on a few batches.


class Outcome(NamedTuple):
    module: nn.Module
    plan: Plan
    report: Report
    converted: Converted
    expected: Expected
    tuned: Tuned


@dataclass(frozen=True)
class Extras:
    """What is done besides the search."""

    gradients: GradientJudge | None
    gradient_tolerance: float | None
    compile: bool
    measure_for_page: Callable[[Judge, Tuned], Callable[[], Measured | NotMeasured]] | None
    journal: Path | None


class MeasuredModel:
    def __init__(
        self, model: Any, captured: Captured, policy: Policy, metric: Metric, extras: Extras, progress: Progress
    ) -> None:
        program = captured.program
        self.model, self._program, self._policy, self._extras = model, program, policy, extras
        self._observed = observed = Observed(program, captured.batches, progress, extras.journal)
        for numbers in observed.by_entry.values():
            check_fits(metric, observed.reference(numbers[0]))
        slow_kernels = not policy.goal.has_kernels and program.device.type == "cpu" and program.is_torch
        judge = Judge(observed, partial(output_error, observed, metric), slow_kernels)
        self._bench = Bench(judge, Clock(program.device), progress, metric, captured.example)
        self._writes = self._writes_to_model()

    def search(self, tolerance: float | None, most_size: float = math.inf) -> Outcome:
        self._check_rows(tolerance)
        return self._finished(self._tuner.tune(tolerance, most_size), may_pin=True)

    def follow(self, plan: Plan) -> Outcome:
        self._check_rows(plan.policy.tolerance)
        with self._bench.progress.stage("Verifying the plan"):
            tuned = check_saved(plan, self._bench)
        return self._finished(tuned, may_pin=False)

    def search_again(self, tolerance: float | None, most_size: float = math.inf) -> Outcome:
        """The user has had the model since it was measured."""
        extras = self._extras
        self._bench.progress.expect(Tuner.steps(self._policy) + bool(extras.gradients) + extras.compile)
        with evaluating(self.model) if extras.gradients else nullcontext():
            if self._has_changed():
                raise CastplanError("The FP32 model or its samples have changed since it was converted. Convert again.")
            return self.search(tolerance, most_size)

    def _has_changed(self) -> bool:
        if self._writes_to_model() != self._writes:
            return True
        program, observed = self._program, self._observed
        return program.is_torch and difference(observed.reference(0), program.reference(observed.batches[0])) > SAME

    @cached_property
    def _tuner(self) -> Tuner:
        return Tuner(backend_for(self._policy, self._bench))

    def _writes_to_model(self) -> list[int]:
        return writes_to(self.model) if isinstance(self.model, nn.Module) else []

    def _check_rows(self, tolerance: float | None) -> None:
        if self._bench.metric == "top1":
            references = map(self._observed.reference, range(len(self._observed.batches)))
            check_enough_rows(sum(map(rows_in, references)), tolerance)

    def _finished(self, tuned: Tuned, may_pin: bool) -> Outcome:
        program, observed, extras, bench = self._program, self._observed, self._extras, self._bench
        if extras.gradients:
            with bench.progress.stage("Judging the gradients"):
                tuned = tune_gradients(tuned, bench, extras.gradients, extras.gradient_tolerance, may_pin)
        if extras.compile:
            with bench.progress.stage("Compiling"):
                tuned = try_compiling(tuned, bench)
        program.forget_trials()
        plan, meaning = tuned.plan, observed.edits(tuned.plan)
        converted = tuned.converted or program.converted(meaning, bench.example, observed.reference(0))
        for_page = extras.measure_for_page and observed.most_calls == 1 and extras.measure_for_page(bench.judge, tuned)
        details = Details(title_of(self.model), op_ranges(program.graph, observed.profile, plan), for_page or None)
        report = report_of(program, meaning, observed.profile, tuned, details)
        expected = replace(self._expected(tuned.verdict), drafts=tuned.drafts)
        return Outcome(self._module(tuned, converted), plan, report, converted, expected, tuned)

    def encoded_by_name(self, plan: Plan) -> dict[str, Encoded]:
        graph, encoded = self._program.graph, self._observed.edits(plan).encoded
        return {graph.values[graph.matrices_of(graph.ops[op])[0]].name: weight for op, weight in encoded.items()}

    def _module(self, tuned: Tuned, converted: Converted) -> nn.Module:
        program, plan = self._program, tuned.plan
        if isinstance(program, GenerationProgram):  # Only the model's own class has generate().
            return serve(program.model, plan, encoded=self.encoded_by_name(plan))
        # If no plan was faster, a copy of the original model keeps any fused paths that it has.
        is_unchanged = plan.policy.goal.has_kernels and not (plan.lowers_anything or plan.is_device_specific)
        better = tuned.module or (program.original() if is_unchanged else None)
        return converted.module if better is None else better

    def _expected(self, verdict: Verdict) -> Expected:
        """What a saved file is checked on: the worst batches that real kernels can run in reasonable time."""
        observed, metric = self._observed, self._bench.metric
        affordable, cases = set(self._bench.judge.affordable()), list[int]()
        for numbers in observed.by_entry.values():
            fitting = sorted(affordable.intersection(numbers))
            if metric == "top1":
                chosen = fitting[:_BATCHES_FOR_SAVING_ROWS]
            else:
                chosen = sorted(fitting, key=lambda number: -verdict.comparisons[number].error)[:BATCHES_FOR_SAVING]
            cases += chosen or [min(numbers, key=lambda number: observed.facts[number].flops)]
        pairs = cache(lambda number: (observed.batches[number], observed.reference(number)))
        firsts = [pairs(numbers[0]) for numbers in observed.by_entry.values()]
        bad_luck = overall([verdict.comparisons[number] for number in cases]) - verdict.error  # Only `top1` has any.
        return Expected(list(map(pairs, cases)), firsts, metric, observed.scales, bad_luck if bad_luck > 0 else 0.0)
