"""Measures a plan's error against FP32."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

from castplan.core.plan import Plan
from castplan.metrics.outputs import Comparison, overall
from castplan.search.objectives import Case, Objective
from castplan.search.observe import Observed

# Most CPUs have no half arithmetic: low convolutions run some 60 times slower than FP32 ones, and low
# matmuls up to 15. These limits, in convolution FLOPs, come to about 0.2, 10 and 60 seconds on two cores.
_QUICK_WORK = 4e8
_REAL_WORK = 3e10
_REAL_WORK_FOR_ONE_BATCH = 2e11
_MATMUL_SHARE = 0.15


@dataclass(frozen=True)
class Verdict:
    """One plan's error on every batch."""

    comparisons: Sequence[Comparison]
    real: frozenset[int]  # The batches that ran on real kernels. The rest were emulated.

    @property
    def error(self) -> float:
        return overall(self.comparisons)


class Judge:
    has_dear_runs = False  # Whether a plan must be exported or compiled before it can run for real.

    def __init__(self, observed: Observed, objective: Objective, slow_kernels: bool) -> None:
        """`slow_kernels` means that the plan's kernels were not chosen for this device."""
        self.observed = observed
        self.slow_kernels = slow_kernels
        self.objective = objective
        self._work = [facts.convolution_flops + _MATMUL_SHARE * facts.flops for facts in observed.facts]
        self._known: dict[bytes, dict[tuple[int, bool], Comparison]] = {}

    def trial(self, plan: Plan, batches: Iterable[int], emulate: bool) -> list[Comparison]:
        return list(self._compare(plan, (Case(number, emulate, is_trial=True) for number in batches)))

    def verdict(self, plan: Plan, advance: Callable[[], None], real: Collection[int]) -> Verdict:
        comparisons = []
        for comparison in self._compare(plan, (Case(number, number not in real) for number in range(len(self._work)))):
            comparisons.append(comparison)
            advance()
        return Verdict(comparisons, frozenset(real))

    def _compare(self, plan: Plan, cases: Iterable[Case]) -> Iterator[Comparison]:
        """Different pins often give the same plan, which is run only once."""
        known = self._known.setdefault(plan.digest, {})
        measure = cache(partial(self.objective, plan))
        for case in cases:
            if case[:2] not in known:
                known[case[:2]] = measure()(case)
            yield known[case[:2]]

    @property
    def can_search_on_real_kernels(self) -> bool:
        return max(self._work) * 100 <= _REAL_WORK

    def affordable(self, quickly: bool = False) -> list[int]:
        """The batches that can run on real kernels in reasonable time, or in next to none, cheapest first."""
        chosen: list[int] = []
        spent = 0.0
        for number in sorted(range(len(self._work)), key=self._work.__getitem__):
            spent += self._work[number]
            most = _QUICK_WORK if quickly else _REAL_WORK if chosen else _REAL_WORK_FOR_ONE_BATCH
            if self.slow_kernels and spent > most:
                break
            chosen.append(number)
        return chosen
