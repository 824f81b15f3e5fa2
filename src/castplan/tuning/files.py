"""Writes plans as files, and opens them in the runtime of their target, so that they are measured where they run."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from castplan.base.errors import CastplanError
from castplan.formats import job
from castplan.formats.formats import Format
from castplan.metrics.outputs import Comparison, compare
from castplan.planning.edits import edits
from castplan.planning.plan import Plan
from castplan.runtimes.table import Session, runtimes_for
from castplan.runtimes.worker import Worker, with_operators
from castplan.torchlib.program import Converted
from castplan.tuning.judge import Judge
from castplan.tuning.objectives import Case
from castplan.tuning.search import Bench

_MOST_BATCHES = 16  # They are all in memory at once. Any others are only emulated.


@dataclass(frozen=True)
class OpenFile:
    session: Session
    written: job.Written
    calls: dict[int | None, job.Case]  # By the number of the batch.
    error_at_other_sizes: float  # Against the module, as `save` will check it.


class Files(Judge):
    """A judge whose real runs are those of a file. Writing one takes long, so every search is emulated."""

    can_search_on_real_kernels = False
    may_give_up = True

    def __init__(self, bench: Bench, format: Format, worker: Worker, folder: Path) -> None:
        super().__init__(bench.judge.observed, self._measurer, slow_kernels=True)
        self._bench, self._format, self._worker, self._folder = bench, format, worker, folder
        self._open: dict[bytes, OpenFile] = {}
        self._numbers = itertools.count()
        self._converted: dict[Hashable, Converted] = {}

    def affordable(self, quickly: bool = False) -> list[int]:
        facts = self.observed.facts
        return sorted(range(len(facts)), key=lambda number: -facts[number].records)[:_MOST_BATCHES]

    def opened(self, plan: Plan) -> OpenFile:
        if plan.digest not in self._open:
            self._open[plan.digest] = self._write(plan)
        return self._open[plan.digest]

    def keep_only(self, plans: list[Plan]) -> None:
        """Each open file holds a copy of the model's weights."""
        for digest in self._open.keys() - {plan.digest for plan in plans}:
            self._open.pop(digest).session.close()
        for key in self._converted.keys() - set(map(_precisions, plans)):
            del self._converted[key]

    def converted(self, plan: Plan) -> Converted:
        """Plans that differ only in their kernels get the same one, which a format then exports only once."""
        program, key = self.observed.program, _precisions(plan)
        if key not in self._converted:
            meaning = edits(program.graph, plan)
            self._converted[key] = program.converted(meaning, self._bench.example, self.observed.reference(0))
        return self._converted[key]

    def _measurer(self, plan: Plan) -> Callable[[Case], Comparison]:
        in_torch = cache(partial(self._bench.judge.objective, plan))

        def measure(case: Case) -> Comparison:
            if case.is_emulated or (call := self.opened(plan).calls.get(case.batch)) is None:
                return in_torch()(case._replace(is_emulated=True))
            file, reference = self.opened(plan), self.observed.reference(case.batch)
            if file.error_at_other_sizes > plan.policy.limit:
                return Comparison(file.error_at_other_sizes, ())
            outputs = file.written.complete(reference, file.session.run(call.batch, call.method))
            return compare(reference, outputs, self._bench.metric)

        return measure

    def _write(self, plan: Plan) -> OpenFile:
        program, metric, format = self.observed.program, self._bench.metric, self._format
        source = self.converted(plan).source_for(format.name)
        calls = ((number, source.call(self.observed.batches[number])) for number in self.affordable())
        cases = [job.Case(call[1], None, metric, call[0], number) for number, call in calls if call]
        if not cases:
            raise CastplanError(f"A {format.name} file holds forward alone, and forward had no samples. Give some.")
        resized = [job.Case(*pair, metric) for pair in source.other_sizes()]

        path = self._folder / str(next(self._numbers)) / f"model{format.suffix or ''}"
        path.parent.mkdir()
        written = format.writer()(job.Job(source, path, program.device, cases + resized, cases[0], plan))
        options = {"load_options": dict(written.load_options), "require_device": True, **written.options}
        runtime = next(each for each in runtimes_for(format.name, path, options) if not each.is_simulation)
        session = runtime.open(path, options, with_operators(self._worker, written.operators, []))
        errors = (
            case.error(written.complete(case.reference, session.run(case.batch)))
            for case in written.cases
            if case.number is None
        )
        return OpenFile(session, written, {case.number: case for case in written.cases}, max(errors, default=0.0))


def _precisions(plan: Plan) -> Hashable:
    return tuple((op.precision, op.scales) for op in plan.ops)
