"""Writes plans as files, and opens them in the runtime of their target, so that they are measured where they run."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from castplan.backends.runtimes import Runtime, Session, runtimes_for
from castplan.backends.writing import job
from castplan.backends.writing.formats import Format
from castplan.backends.writing.reuse import Draft
from castplan.base.scratch import Scratch
from castplan.core.plan import Plan
from castplan.inputs.samples import Batch
from castplan.metrics.outputs import Comparison, compare, overall
from castplan.process._compat import pytree
from castplan.process.mapping import give_back_freed_memory, is_large
from castplan.programs.program import Converted
from castplan.search.backend import Bench
from castplan.search.judge import Judge
from castplan.search.objectives import Case
from castplan.weights.store import writes_to_any_weight
from castplan.worker.process import Worker, with_operators
from castplan.worker.session import Options

# So many batches run in the file, whose inputs are all in memory at once. Any others are only emulated.
_FEWEST_BATCHES, _MOST_BATCHES, _INPUT_BYTES = 16, 256, 64 << 20


@dataclass(frozen=True)
class OpenFile:
    session: Session
    written: job.Written
    cases: dict[int | None, job.Case]  # By the number of the batch.

    def error_at_other_sizes(self) -> float:
        """The worst error on resized inputs. The converted module is the reference, as it will be for `save`."""
        resized = (case for case in self.written.cases if case.number is None)
        errors = (case.error(self.written.outputs(case, case.reference, self.session.run)) for case in resized)
        return max(errors, default=0.0)

    def seconds(self, number: int) -> float:
        """One round of timing. For a stream, it is of the first step."""
        case = self.cases[number]
        args, kwargs = self.written.arranged(case.to_time or case.batch)
        return self.session.time(Batch((*args, *self.written.state.values()), kwargs), case.method)


class Files(Judge):
    """A judge whose real runs are those of a file. Writing one takes long, so every search is emulated."""

    can_search_on_real_kernels = False
    has_dear_runs = True

    def __init__(self, bench: Bench, format: Format) -> None:
        super().__init__(bench.judge.observed, self._measurer, slow_kernels=True)
        self._bench, self._format = bench, format
        # Each plan has a process of its own, so that its memory can be told and is freed whole.
        self._workers, self._for_samples = defaultdict[bytes, Worker](Worker), Worker()
        self._drafts: dict[tuple[bytes, str], Draft] = {}  # Each entry has a file of its own.
        self._open: dict[tuple[bytes, str], OpenFile] = {}
        self._converted: dict[Hashable, Converted] = {}
        self._errors_at_other_sizes: dict[tuple[bytes, str], float] = {}
        self._exports: dict[Hashable, Any] = {}
        self.opens_one_plan = is_large(self.observed.program.weight_bytes(None))  # A runtime copies the weights.

    @contextmanager
    def in_workers(self) -> Iterator[None]:
        """The files that are kept stay on disk afterwards, so a later search need not write them again."""
        try:
            with self._for_samples:
                yield
        finally:
            self._close_all_but(())
            self._converted.clear()

    def affordable(self, quickly: bool = False) -> list[int]:
        facts = self.observed.facts
        ranked = (
            sorted(numbers, key=lambda number: -facts[number].records) for numbers in self.observed.by_entry.values()
        )
        return [number for numbers in ranked for number in numbers[: self._batches_in_a_file]]

    @cached_property
    def _batches_in_a_file(self) -> int:
        inputs = pytree.tree_leaves(self.observed.batches[0])
        size = sum(getattr(leaf, "nbytes", 0) for leaf in inputs) or _INPUT_BYTES
        return min(max(_INPUT_BYTES // size, _FEWEST_BATCHES), _MOST_BATCHES)

    def opened(self, plan: Plan, entry: str) -> OpenFile:
        key = plan.digest, entry
        if key not in self._open:
            if self.opens_one_plan:
                self._close_all_but([plan.digest])
            file = self._opening(self._draft(plan, entry), self._workers[plan.digest])
            self._errors_at_other_sizes[key] = file.error_at_other_sizes()
            self._open[key] = file
        return self._open[key]

    def takes(self, plan: Plan, batch: int) -> bool:
        cases = self._draft(plan, self.observed.facts[batch].entry).written.cases
        return any(case.number == batch for case in cases)

    def verified(self, plan: Plan) -> list[Draft]:
        """The plan's files. Each has its error in this runtime, if it has run on enough samples for `save`."""
        drafts, known = [], self._known.get(plan.digest, {})
        for entry, numbers in self.observed.by_entry.items():
            module = self.converted(plan).source_for(self._format.name, entry).module
            draft = replace(self._draft(plan, entry), module=module, writes=writes_to_any_weight(module))
            real = [known[n, False] for n in numbers if (n, False) in known and self.takes(plan, n)]
            if len(real) >= min(len(numbers), job.BATCHES_FOR_SAVING):
                error = max(overall(real), self._errors_at_other_sizes[plan.digest, entry])
                runtime = self._runtime_for(draft.path, dict(draft.written.options))
                draft = replace(draft, written=replace(draft.written, errors={runtime.name: error}))
            drafts.append(draft)
        return drafts

    def sample_opened(self, path: Path) -> Session:
        """Opens the small file in which one site's layers are timed."""
        return self._runtime_for(path, {}).open(path, {}, self._for_samples)

    def any_session(self) -> Session | None:
        return next((file.session for file in self._open.values()), None)

    def keep_only(self, plans: Sequence[Plan]) -> None:
        """Closes and drops the files of other plans, since each holds a copy of the weights on disk and in memory."""
        kept = {plan.digest for plan in plans}
        self._close_all_but(kept)
        for key in [key for key in self._drafts if key[0] not in kept]:
            del self._drafts[key]  # Its folder goes too, unless a result holds it.
        for precisions in self._converted.keys() - set(map(_precisions, plans)):
            del self._converted[precisions]

    def converted(self, plan: Plan) -> Converted:
        """Plans that differ only in their kernels get the same one, which a format then exports only once."""
        program, key = self.observed.program, _precisions(plan)
        if key not in self._converted:
            meaning = self.observed.edits(plan)
            self._converted[key] = program.converted(meaning, self._bench.example, self.observed.reference(0))
        return self._converted[key]

    def _close_all_but(self, digests: Collection[bytes]) -> None:
        self._open = {key: file for key, file in self._open.items() if key[0] in digests}
        for digest in self._workers.keys() - digests:
            self._workers.pop(digest).close()

    def _compare(self, plan: Plan, cases: Iterable[Case]) -> Iterator[Comparison]:
        """A miss at other sizes fails every real run. It is not kept with them, since another tolerance may follow."""
        for case, comparison in zip(cases := list(cases), super()._compare(plan, cases), strict=True):
            error = self._errors_at_other_sizes.get((plan.digest, self.observed.facts[case.batch].entry), 0.0)
            yield comparison if case.is_emulated or error <= plan.policy.limit else Comparison(error, ())

    def _measurer(self, plan: Plan) -> Callable[[Case], Comparison]:
        in_torch = cache(partial(self._bench.judge.objective, plan))

        def measure(case: Case) -> Comparison:
            file = None if case.is_emulated else self.opened(plan, self.observed.facts[case.batch].entry)
            if file is None or case.batch not in file.cases:
                return in_torch()(case._replace(is_emulated=True))
            in_file = file.cases[case.batch]
            # A case brings its own reference if the model draws noise. That is the module's, whose error comes on top.
            reference = self.observed.reference(case.batch) if in_file.reference is None else in_file.reference
            outputs = file.written.outputs(in_file, reference, file.session.run)
            comparisons = [compare(reference, outputs, self._bench.metric, self.observed.scales)]
            if in_file.reference is not None:
                comparisons.append(in_torch()(case._replace(is_emulated=True)))
            return max(comparisons, key=lambda comparison: comparison.error)

        return measure

    def _draft(self, plan: Plan, entry: str) -> Draft:
        if (plan.digest, entry) not in self._drafts:
            self._drafts[plan.digest, entry] = self._write(plan, entry)
        return self._drafts[plan.digest, entry]

    def _write(self, plan: Plan, entry: str) -> Draft:
        observed, metric, format = self.observed, self._bench.metric, self._format
        source, generates = self.converted(plan).source_for(format.name, entry), plan.cache is not None
        numbers = (number for number in self.affordable() if observed.facts[number].entry == entry)
        cases = list(
            filter(None, (job.case_for(source, observed.batches[n], None, metric, n, observed.scales) for n in numbers))
        )
        resized = [job.resized_case(*pair, metric, observed.scales, plan) for pair in source.other_sizes()]

        folder = Scratch()
        path = folder.path / f"model{'' if generates else format.suffix or ''}"
        if generates:
            path.mkdir()
        device = observed.program.device
        task = job.Job(source, path, device, cases + resized, cases[0], plan, observed.reference, self._exports)
        written = format.writer((), generates)(task)
        return Draft(folder, path, written, device)

    def _runtime_for(self, path: Path, options: Options) -> Runtime:
        return next(runtime for runtime in runtimes_for(self._format.name, path, options) if not runtime.is_simulation)

    def _opening(self, draft: Draft, worker: Worker) -> OpenFile:
        path, written = draft.path, draft.written
        if self.opens_one_plan:
            give_back_freed_memory()
        options = {"load_options": dict(written.load_options), "require_device": True, **written.options}
        runtime = self._runtime_for(path, options)
        session = runtime.open(written.stand_in or path, options, with_operators(worker, written.operators, []))
        return OpenFile(session, written, {case.number: case for case in written.cases})


def _precisions(plan: Plan) -> Hashable:
    return tuple((op.precision, op.scales, op.scheme and op.kernel) for op in plan.ops)
