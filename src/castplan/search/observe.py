"""One FP32 pass over the samples: each value's range, each op's work, and the reference outputs."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from castplan.base.errors import CastplanError
from castplan.base.progress import Progress
from castplan.core.edits import Edits, edits
from castplan.core.graph import Graph, Origin, Profile
from castplan.core.plan import Plan
from castplan.core.rules import Kind
from castplan.inputs.episodes import calls_in
from castplan.inputs.spool import Spool
from castplan.metrics.outputs import difference, floors_of, named_outputs, own_scales
from castplan.models.python_model import parameters_digest
from castplan.ops.flops import flops_of
from castplan.process.journal import Journal
from castplan.process.state import SAME
from castplan.programs.program import Call, Inputs, OpFailure, Probe, Program, graph_differs
from castplan.search.calibration import Calibration
from castplan.weights.encoder import Encoded

_KEPT_OUTPUT_BYTES = 1 << 30  # Beyond this much on disk, references are computed again when they are needed.
_RECENT_OUTPUTS = 5  # This is enough for the batches of a search.


@dataclass(frozen=True)
class BatchFacts:
    flops: int
    convolution_flops: int
    records: int  # How many values reach their peak in this batch.
    entry: str
    elements: int  # The number of elements in all its activations.
    calls: int  # It is more than 1 for an episode.


class Observed:
    def __init__(
        self, program: Program, batches: Sequence[Inputs], progress: Progress, kept_in: Path | None = None
    ) -> None:
        """`kept_in` is the folder for the journal."""
        self.program = program
        self.batches = batches
        self.encoded: Mapping[int, Encoded] = {}  # Integer weights from other samples, to use in place of its own.
        self._progress = progress
        self._references: Spool[Any] = Spool(())
        kept = self._references
        self._recent = lru_cache(_RECENT_OUTPUTS)(
            lambda number: kept[number] if number < len(kept) else program.reference(batches[number])
        )
        probe = RangeProbe(program.graph)
        convolutions = [i for i, op in enumerate(program.graph.ops) if op.rule is Kind.CONVOLUTION]
        totals, kinds, sizes = [(0, 0, 0)], [], []
        with progress.stage("Observing FP32", len(batches)) as advance:
            for number in range(len(batches)):
                probe.batch = number
                outputs = self._checked_run(number, probe)
                if self._references.nbytes <= _KEPT_OUTPUT_BYTES:
                    self._references.append(outputs)
                totals.append((probe.flops.total(), sum(probe.flops[op] for op in convolutions), probe.activations))
                sizes.append(own_scales(outputs))
                kinds.append((program.entry_of(inputs := batches[number]), calls_in(inputs)))
                advance()
        self.profile = replace(probe.profile(), runs=sum(calls for _, calls in kinds))
        self.scales = floors_of(sizes)  # An output that is smaller is judged against this.
        self.journal = Journal(kept_in, self._subject() if kept_in else "")
        records = probe.records()
        self.facts = [
            BatchFacts(after[0] - before[0], after[1] - before[1], records[number], entry, after[2] - before[2], calls)
            for number, ((before, after), (entry, calls)) in enumerate(zip(pairwise(totals), kinds, strict=True))
        ]
        # The numbers of each entry's batches.
        self.by_entry = {
            name: [n for n, batch in enumerate(self.facts) if batch.entry == name] for name in program.entries
        }

    @property
    def most_calls(self) -> int:
        """The most calls that one sample makes. Over several calls, each one's error feeds the next."""
        return max(batch.calls for batch in self.facts)

    @cached_property
    def calibration(self) -> Calibration:
        return Calibration(self.program, self.batches, self._progress, self.journal)

    def edits(self, plan: Plan) -> Edits:
        """What the plan means, with its integer weights encoded."""
        meaning = edits(self.program.graph, plan)
        return (
            replace(meaning, encoded=self.encoded or self.calibration.encoded(plan)) if plan.integer_dtypes else meaning
        )

    def typical(self, among: Collection[int] | None = None) -> list[int]:
        """For each entry, the number of a batch of median work."""
        chosen = ([n for n in numbers if among is None or n in among] for numbers in self.by_entry.values())
        return [
            sorted(numbers, key=lambda number: self.facts[number].flops)[len(numbers) // 2]
            for numbers in chosen
            if numbers
        ]

    def reference(self, number: int) -> Any:
        return self._recent(number)

    def _subject(self) -> str:
        """The outputs stand for the samples, and for all that the model has besides its parameters and its graph."""
        outputs = (pair for number in range(len(self.batches)) for pair in named_outputs(self.reference(number)))
        digests = [parameters_digest({name: leaf}) for name, leaf in outputs if isinstance(leaf, torch.Tensor)]
        return repr((self.program.fingerprints, digests))

    def _checked_run(self, number: int, probe: Probe) -> Any:
        try:
            outputs = self.program.observe(self.batches[number], probe)
        except OpFailure as failure:
            raise CastplanError(
                f"The FP32 model itself fails on batch {number + 1}, at {failure.source} "
                f"({failure}). Check that batch's shapes and values.",
                batch=number + 1,
            ) from failure.__cause__
        for name, leaf in named_outputs(outputs):
            if isinstance(leaf, torch.Tensor) and leaf.isnan().any():
                raise CastplanError(
                    f"The FP32 model itself gives NaN in {name} on batch {number + 1}"
                    f"{self._first_nan(number)}, so there is nothing to check against. Fix that batch or the model.",
                    batch=number + 1,
                )
        reference = self.program.reference(self.batches[number])
        # An ONNX graph was not captured, so it cannot differ. Its sums may, which a vocoder magnifies beyond any limit.
        if self.program.is_torch and (error := difference(reference, outputs)) > SAME:
            raise graph_differs(error, number + 1)
        return reference

    def _first_nan(self, number: int) -> str:
        probe = _NanProbe()
        self.program.observe(self.batches[number], probe)
        if probe.first is None:
            return ""
        graph = self.program.graph
        makers = graph.makers(probe.first)
        return f", first seen in {graph.ops[makers[0]] if makers else graph.values[probe.first].name}"


class RangeProbe(Probe):
    def __init__(self, graph: Graph) -> None:
        self.batch = 0
        self.flops: Counter[int] = Counter()
        self.activations = 0  # The elements of all that was computed.
        self._weights: dict[int, int] = {}
        self._graph = graph
        self._peaks: dict[int, tuple[float, int]] = {}  # Each peak, with the batch that set it.
        self._fractional: set[int] = set()
        self._elements: Counter[int] = Counter()

    def on_value(self, value: int, tensor: torch.Tensor) -> None:
        self._elements[value] += tensor.numel()
        root = self._graph.values[value].root
        is_constant = value == root and self._graph.origin(value) is Origin.WEIGHT
        if is_constant:
            self._weights[value] = tensor.numel()
        elif value == root:
            self.activations += tensor.numel()
        if is_constant and value in self._peaks:
            return
        tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
        peak = _finite_peak(tensor)
        if value not in self._peaks or peak > self._peaks[value][0]:
            self._peaks[value] = peak, self.batch
        if value not in self._fractional and not _is_whole(tensor, peak):
            self._fractional.add(value)

    def on_op(self, op: int, call: Call) -> None:
        self.flops[op] += flops_of(self._graph.ops[op].key.name, call) if self._graph.ops[op].kind.is_heavy else 0

    def profile(self) -> Profile:
        peaks = {value: peak for value, (peak, _) in sorted(self._peaks.items())}
        whole = frozenset(peaks.keys() - self._fractional)
        return Profile(peaks, whole, dict(self._elements), dict(self.flops), weights=dict(self._weights))

    def records(self) -> Counter[int]:
        computed = (value for value in self._peaks if self._graph.origin(value) is not Origin.WEIGHT)
        return Counter(self._peaks[value][1] for value in computed)


class _NanProbe(Probe):
    first: int | None = None

    def on_value(self, value: int, tensor: torch.Tensor) -> None:
        if self.first is None and tensor.isnan().any():
            self.first = value


def _finite_peak(tensor: torch.Tensor) -> float:
    if tensor.numel() == 0:
        return 0.0
    least, most = (bound.item() for bound in tensor.aminmax())
    if math.isfinite(least) and math.isfinite(most):
        return max(-least, most)
    return tensor.nan_to_num(0.0, 0.0, 0.0).abs().max().item()


def _is_whole(tensor: torch.Tensor, peak: float) -> bool:
    # Above 2**23 every FP32 number is whole, which says nothing.
    return peak.is_integer() and peak < 2**23 and torch.equal(tensor, tensor.round())
