"""One verified run, sample by sample: how many there were, which are the worst, and what their answers are."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from castplan.inputs.sources import Source, Sources
from castplan.metrics.answers import Answers
from castplan.metrics.outputs import Comparison
from castplan.report.agreement import Agreement, of_embeddings, of_scores, similarities

_WORST = 5
_LONGEST_SHOWN = 400  # In characters.

# For the number of a batch and a row of it: FP32's answer and the result's, in words.
Answering = Callable[[int, int], tuple[str, str]]


@dataclass(frozen=True)
class WorstSample:
    origin: str
    error: float
    # These three are the user's own data, so they are given only on request.
    text: str | None = None
    fp32_answer: str | None = None
    answer: str | None = None


class _Place(NamedTuple):
    error: float
    batch: int
    row: int | None  # None if the error is the whole batch's.


class JudgedSamples:
    def __init__(
        self,
        comparisons: Sequence[Comparison],
        sources: Sources | None = None,
        mask_of: Callable[[int], Tensor | None] = lambda batch: None,
    ) -> None:
        """`sources` are given for each batch, if they are known. `mask_of` gives a batch's attention mask."""
        count, made_up = len(comparisons), [Source("a padded batch of two samples", is_repeat=True)]
        sources = sources or [[Source(f"batch {number}")] for number in range(1, count + 1)]
        self._sources = [*sources, *[made_up] * count][:count]
        self._comparisons, self._mask_of = comparisons, mask_of
        self._own = [batch for batch in range(count) if not self._sources[batch][0].is_repeat]
        self._answers = {batch: answers for batch in self._own if (answers := self._answers_of(batch))}

    def count(self, batches: Iterable[int] | None = None) -> int:
        """Counts the samples in these batches, or in all."""
        own = self._own if batches is None else set(batches).intersection(self._own)
        return sum(self._answers[batch].rows if batch in self._answers else len(self._sources[batch]) for batch in own)

    def agreement(self) -> Agreement | None:
        divergences = [self._comparisons[batch].divergence for batch in self._own]
        if divergences and None not in divergences:
            outputs = [self._comparisons[batch].outputs[0] for batch in self._own]
            rows = [output.rows for output in outputs]
            kl = sum(count * (divergence or 0) for count, divergence in zip(rows, divergences, strict=True)) / sum(rows)
            return Agreement(kl=kl, top1_agreement=sum(output.same_top for output in outputs) / sum(rows))
        if self._kind == "embedding":
            return of_embeddings(*self._joined)
        if self._kind == "score":
            sources = (self._source(batch, row) for batch in self._own for row in range(self._answers[batch].rows))
            return of_scores(*self._joined, [source.texts[0] if source.texts[1:] else "" for source in sources])
        if self._kind == "label":
            changes = [self._unpadded(batch, own.expected != own.given) for batch, own in self._answers.items()]
            return Agreement(labels=sum(map(len, changes)), labels_changed=sum(int(part.sum()) for part in changes))
        return None

    def worst(self) -> tuple[WorstSample, ...]:
        return tuple(WorstSample(self._source(batch, row).origin, error) for error, batch, row in self._worst)

    def worst_shown(self, labels: Mapping[int, str], answering: Answering | None = None) -> tuple[WorstSample, ...]:
        """Gives the worst samples with their text and their answers. `labels` names a classifier's classes."""
        shown = []
        for error, batch, row in self._worst:
            source, answers = self._source(batch, row), ("", "")
            if not source.is_repeat:
                answers = answering(batch, row or 0) if answering else self._in_words(batch, row or 0, labels)
            shown.append(WorstSample(source.origin, error, *map(_shortened, (" | ".join(source.texts), *answers))))
        return tuple(shown)

    def _answers_of(self, batch: int) -> Answers | None:
        """None if the output's first dimension is not that of the batch's rows."""
        answers, sources = self._comparisons[batch].answers, self._sources[batch]
        is_whole = len(sources) == 1 and not sources[0].texts  # A file of arrays may hold any number of rows.
        return answers if answers and (is_whole or answers.rows == len(sources)) else None

    @cached_property
    def _kind(self) -> str | None:
        """The kind of the answers is None unless all batches have the same kind, and embeddings of one width."""
        forms = {(own.kind, own.kind == "embedding" and own.expected.shape[1]) for own in self._answers.values()}
        return forms.pop()[0] if len(forms) == 1 and len(self._answers) == len(self._own) else None

    @cached_property
    def _joined(self) -> tuple[Tensor, Tensor]:
        answers = self._answers.values()
        return torch.cat([own.expected for own in answers]), torch.cat([own.given for own in answers])

    @cached_property
    def _worst(self) -> list[_Place]:
        def places(batch: int) -> Iterator[_Place]:
            errors = self._answers[batch].errors if batch in self._answers else None
            if errors is None:
                yield _Place(self._comparisons[batch].error, batch, None)
            else:
                largest, rows = errors.topk(min(_WORST, len(errors)))
                yield from map(_Place, largest.tolist(), [batch] * _WORST, rows.tolist())

        found = (place for batch in range(len(self._comparisons)) for place in places(batch) if place.error)
        return heapq.nlargest(_WORST, found, key=lambda place: place.error)

    def _source(self, batch: int, row: int | None) -> Source:
        first, *others = sources = self._sources[batch]
        if row is None:
            return first._replace(origin=f"{first.origin}, with {len(others)} more in its batch") if others else first
        is_whole = len(sources) < self._answers[batch].rows
        return Source(f"row {row + 1} of {first.origin}") if is_whole else sources[row]

    def _unpadded(self, batch: int, labels: Tensor, rows: int | slice = slice(None)) -> Tensor:
        mask = self._mask_of(batch) if labels.dim() == 2 else None
        fits = mask is not None and mask.shape == labels.shape
        return labels[rows][mask[rows].cpu().bool()] if mask is not None and fits else labels[rows].flatten()

    def _in_words(self, batch: int, row: int, labels: Mapping[int, str]) -> tuple[str, str]:
        if self._kind is None:
            return "", ""
        counts = (own.rows for own in self._answers.values())
        starts = dict(zip(self._answers, accumulate(counts, initial=0), strict=False))

        def nearest(vectors: Tensor) -> str:
            place = int(similarities(vectors, [starts[batch] + row]).argmax())
            other = max(number for number, start in starts.items() if start <= place)
            source = self._source(other, place - starts[other])
            return ": ".join([f"nearest is {source.origin}", *source.texts])

        def named(classes: Tensor) -> str:
            found = self._unpadded(batch, classes, row)[:_LONGEST_SHOWN].tolist()
            return " ".join(str(labels.get(label, label)) for label in found)

        own = self._answers[batch]
        if self._kind == "embedding":
            return (nearest(self._joined[0]), nearest(self._joined[1])) if self.count() > 1 else ("", "")
        if self._kind == "score":
            return f"score {own.expected[row]:.5g}", f"score {own.given[row]:.5g}"
        return named(own.expected), named(own.given)


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
