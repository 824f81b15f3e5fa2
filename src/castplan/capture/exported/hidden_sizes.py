"""Refuses a model that branches on a size in code that capture skips.

Such a branch leaves no guard. So the model is watched as it runs: two runs at different sizes show where each of its
comparisons would turn, and model and graph are compared there. Where that would cost too much, the comparison is
given the other answer instead.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from castplan.base.errors import CaptureError
from castplan.capture.exported.size_reads import SizeReads, Use, Visit
from castplan.capture.exported.trials import Outcome, Twins, same_outcome
from castplan.capture.exported.value_reads import Site
from castplan.inputs.conditions import Axis
from castplan.inputs.resizing import Group, axis_groups, resized
from castplan.inputs.sizes import shapes_of
from castplan.programs.program import Inputs

_MOST_WORK = 1 << 24  # The elements that one trial may write, which takes a fraction of a second.
_GROWTH = 4  # Twice the size is this many times the work, in attention.
_NEARBY = 256  # How far above a size one is looked for that the graph accepts, such as a multiple of 32.
_MOST_STARTS = 4  # A branch may hold another, which shows only from an input that takes the first.


class _Run(NamedTuple):
    inputs: Inputs
    outcome: Outcome
    reads: SizeReads


def check_hidden_sizes(twins: Twins, example: Inputs, samples: Iterable[Inputs], linked: Sequence[Group] = ()) -> None:
    """`linked` are further groups of axes that grow by the same amount, although their sizes differ."""
    search = _Search(twins, example)
    if search.first.outcome is None:
        return
    for number, start in enumerate(search.starts):
        if number < _MOST_STARTS and (search.skipped or start.reads.comparisons):
            for axes in (*axis_groups(twins.sizes, list(start.inputs), every_axis=True), *linked):
                search.along(start, axes)
    suspects = {visit: start for visit, start in search.out_of_reach.items() if search.may_matter(visit, start)}
    for inputs in samples if suspects else ():  # The graph is compared with the model on every sample anyway.
        search.run(inputs)
    if untried := [site for site, count in suspects if len(search.answers[site, count]) == 1]:
        raise _refusal(untried[0], "has a branch for sizes that no sample has, and that may change the result")


class _Search:
    def __init__(self, twins: Twins, example: Inputs) -> None:
        self._twins, self._marks_sizes = twins, True
        self.answers: dict[Visit, set[bool]] = {}
        self.out_of_reach: dict[Visit, _Run] = {}  # Comparisons that turn only at a size that is too large to try.
        self.first = self.run(example)
        if self.first.outcome is None:  # The model insists on plain integers.
            self._marks_sizes = False
            self.first = self.run(example)
        self.starts = [self.first]
        self.skipped = [site for site in self.first.reads.calls if site not in twins.captured_calls]
        self._most_work = max(_MOST_WORK, _GROWTH * self.first.reads.meter.work)

    def run(self, inputs: Inputs) -> _Run:
        reads = SizeReads(marks_sizes=self._marks_sizes)
        outcome = self._twins.model(inputs, reads)
        for visit, compared in reads.comparisons.items():
            self.answers.setdefault(visit, set()).add(compared.answer)
        return _Run(inputs, outcome, reads)

    def along(self, start: _Run, axes: Group) -> None:
        """Tries sizes of these axes, from small to large, while the work allows."""
        usual = start.inputs[axes[0][0]].shape[axes[0][1]]
        probes = (self._accepted(start, axes, size) for size in (usual // 2, 2 * usual))
        runs = ((size, self._tried(start, axes, size)) for size in probes if size not in (None, usual))
        size, other = next(((size, run) for size, run in runs if run.outcome is not None), (None, start))
        if size is None:
            return
        turns = _turning_points(usual, start, size, other)
        largest, last, done = usual, start, {usual, size}
        for size in self._sizes_to_try(start, axes, turns):
            if size > largest and last.reads.meter.work * _GROWTH > self._most_work:
                break
            if size not in done:
                done.add(size)
                run = self._tried(start, axes, size)
                if size > largest and run.outcome is None:
                    return  # The model itself goes no further.
                if size > largest:
                    turns |= _turning_points(largest, last, size, run)
                    largest, last = size, run
        for visit, turn in turns.items():
            if 2 * turn > largest and visit in start.reads.comparisons and self._can_turn(start, axes, visit, turn):
                self.out_of_reach[visit] = start

    def may_matter(self, visit: Visit, start: _Run) -> bool:
        """Whether this comparison's other answer may change the result.

        A branch that cuts long inputs does nothing to a small one, so any new step counts as a change.
        """
        use = start.reads.comparisons[visit].use
        if use is Use.LIMIT:
            return True
        ours, theirs = SizeReads(visit), SizeReads(visit)
        forced = self._twins.model(start.inputs, ours)
        if forced is None and not ours.stopped_a_count:  # The branch only raises an error.
            return False
        captured = self._twins.graph(start.inputs, theirs)
        if use is Use.CONVERSION:  # The wrong number may change the result without any branch.
            new_calls = ours.calls.keys() - start.reads.calls.keys() - theirs.calls.keys()
            return bool(new_calls if forced is None else new_calls & ours.steps)
        known = start.reads.steps | theirs.steps
        has_new_branch = ours.comparisons.keys() - start.reads.comparisons.keys() - theirs.comparisons.keys()
        return bool(ours.steps - known or has_new_branch) or not same_outcome(forced, captured)

    def _tried(self, start: _Run, axes: Group, size: Any) -> _Run:
        known = {site for site, _ in self.answers}
        inputs = list(start.inputs)
        for axis, length in _lengths(start.inputs, axes, size).items():
            inputs = resized(inputs, [axis], length)
        run = self.run(inputs)
        if run.outcome is not None and not same_outcome(run.outcome, self._twins.graph(run.inputs, None)):
            shapes = ", ".join(str(tuple(run.inputs[index].shape)) for index in dict(axes))
            raise _refusal(self._cause(start, run), f"takes a path that the graph lacks, for the sizes {shapes}")
        if run.outcome is not None and any(site not in known for site, _ in run.reads.comparisons):
            self.starts.append(run)
        return run

    def _cause(self, start: _Run, run: _Run) -> Site:
        before = start.reads.comparisons
        turned = (
            visit[0] for visit, now in run.reads.comparisons.items() if now.answer != before.get(visit, now).answer
        )
        skipped = (site for site in run.reads.calls if site not in self._twins.captured_calls)
        return next(iter([*turned, *skipped, *run.reads.calls, *(site for site, _ in before)]))

    def _sizes_to_try(self, start: _Run, axes: Group, turns: Mapping[Visit, float]) -> list[int]:
        """The sizes around each turn, and doublings up to there. These go further if skipped code may hide a turn."""
        around = (size for turn in map(int, turns.values()) for size in (turn // 2, turn - 1, turn, turn + 1, 2 * turn))
        wanted = {self._accepted(start, axes, size) for size in around} - {None}
        top = _MOST_WORK if self.skipped else max(filter(None, wanted), default=0)
        ladder = (step for power in range(top.bit_length()) for step in (2 << power, 3) if step <= top)
        return sorted(filter(None, wanted | {self._accepted(start, axes, size) for size in ladder}))

    def _can_turn(self, start: _Run, axes: Group, visit: Visit, turn: float) -> bool:
        """Whether the graph accepts a size at which this is a branch that goes the other way."""
        use, (filename, line, _) = start.reads.comparisons[visit].use, visit[0]
        is_skipped = any(site[:2] == (filename, line) for site in self.skipped)
        if use is Use.REMAINDER or (use is Use.LIMIT and not is_skipped):
            return False
        usual = start.inputs[axes[0][0]].shape[axes[0][1]]
        if use is Use.EQUALITY:
            size = _size_with_the_remainder(start, visit, usual) or round(turn)
            return self._accepted(start, axes, size) == size
        return turn >= usual and self._accepted(start, axes, int(2 * turn)) is not None

    def _accepted(self, start: _Run, axes: Group, least: int) -> int | None:
        """The first size from `least` on that the graph accepts. Sizes of 0 and 1 have checks of their own."""

        def accepts(size: int) -> bool:
            shapes = list(shapes_of(start.inputs))
            for (index, axis), length in _lengths(start.inputs, axes, size).items():
                shapes[index] = (*shapes[index][:axis], length, *shapes[index][axis + 1 :])
            return self._twins.sizes.accept(shapes)

        return next(filter(accepts, range(least, least + _NEARBY)), None) if least > 1 else None


def _lengths(inputs: Inputs, axes: Group, size: int) -> dict[Axis, int]:
    """The new length of each axis. The first gets `size`, and each other keeps its difference from the first."""
    usual = {(index, axis): inputs[index].shape[axis] for index, axis in axes}
    return {axis: max(length - usual[axes[0]] + size, 1) for axis, length in usual.items()}


def _turning_points(first_size: int, first: _Run, second_size: int, second: _Run) -> dict[Visit, float]:
    """For each comparison that depends on the size, where a line through these two runs has it turn."""

    def points() -> Iterator[tuple[Visit, float]]:
        for visit in first.reads.comparisons.keys() & second.reads.comparisons.keys():
            before, after = (run.reads.comparisons[visit].margin for run in (first, second))
            if before != after and math.isfinite(before - after):
                yield visit, first_size - before * (second_size - first_size) / (after - before)

    return {visit: turn for visit, turn in points() if turn > 1}


def _size_with_the_remainder(start: _Run, visit: Visit, usual: int) -> int | None:
    """Where `size % period == wanted` holds. A remainder wraps around, so a line through two runs misses that size."""
    comparisons = start.reads.comparisons
    for (site, _), compared in comparisons.items():
        if compared.use is Use.REMAINDER and site[:2] == visit[0][:2]:
            period, size = usual - compared.margin, usual - comparisons[visit].margin
            return round(size if size > 1 else size + period)
    return None


def _refusal(site: Site, problem: str) -> CaptureError:
    return CaptureError(
        f"The model depends on a size at {site}, in code that it skips while it is captured. There it {problem}."
        "\nLet that code run while the model is exported too, or bound the size with dynamic_shapes."
    )
