"""Measures a plan's error against FP32."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from castplan.metrics import Comparison, Metric, compare
from castplan.planning.plan import Plan
from castplan.tuning.observe import Observed

# Most CPUs have no half arithmetic: low convolutions run some 60 times slower than FP32 ones, and low
# matmuls up to 15. These limits, in convolution FLOPs, come to about 10 and 60 seconds on two cores.
_REAL_WORK = 3e10
_REAL_WORK_FOR_ONE_BATCH = 2e11
_MATMUL_SHARE = 0.15


@dataclass(frozen=True)
class Verdict:
    """One plan's error on every batch."""

    comparisons: Sequence[Comparison]
    real: frozenset[int]  # the batches that ran on real kernels; the rest were emulated

    @property
    def error(self) -> float:
        return max(comparison.error for comparison in self.comparisons)


class Judge:
    def __init__(self, observed: Observed, metric: Metric, slow_kernels: bool) -> None:
        """`slow_kernels` means that the plan's kernels were not chosen for this device."""
        self.observed = observed
        self.slow_kernels = slow_kernels
        self._metric = metric

    def worst(self, plan: Plan, batches: Iterable[int], emulate: bool, stop_above: float = math.inf) -> Comparison:
        run = self.observed.program.runner(plan, emulate)
        worst = None
        for number in batches:
            comparison = compare(self.observed.reference(number), run(self.observed.batches[number]), self._metric)
            worst = comparison if worst is None or comparison.error > worst.error else worst
            if worst.error > stop_above:
                break
        assert worst is not None
        return worst

    def verdict(self, plan: Plan, advance: Callable[[], None]) -> Verdict:
        real = frozenset(self.affordable())
        runs = {emulate: self.observed.program.runner(plan, emulate) for emulate in (False, True)}
        comparisons = []
        for number, inputs in enumerate(self.observed.batches):
            comparisons.append(compare(self.observed.reference(number), runs[number not in real](inputs), self._metric))
            advance()
        return Verdict(comparisons, real)

    def affordable(self) -> list[int]:
        """The batches that can run on real kernels in reasonable time, cheapest first."""
        work = [facts.convolution_flops + _MATMUL_SHARE * facts.flops for facts in self.observed.facts]
        chosen: list[int] = []
        spent = 0.0
        for number in sorted(range(len(work)), key=work.__getitem__):
            spent += work[number]
            if self.slow_kernels and spent > (_REAL_WORK if chosen else _REAL_WORK_FOR_ONE_BATCH):
                break
            chosen.append(number)
        return chosen
