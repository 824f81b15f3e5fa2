"""How far a result's answers agree with FP32's, in the terms of the model's task."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from castplan.base.errors import figure

MOST_COMPARED = 2000  # Each sample is compared with every other, so only the first so many are.
_NEIGHBOURS = 10


@dataclass(frozen=True)
class Agreement:
    """Only the fields of the model's own task are set."""

    least_cosine: float | None = None
    mean_cosine: float | None = None
    neighbours: int | None = None  # How many of each sample's nearest were looked at.
    neighbours_kept: float | None = None

    ranked_pairs: int | None = None  # The pairs of samples that FP32 scores differently.
    ranking_agreement: float | None = None  # The share of those that keep their order.
    is_by_query: bool | None = None  # Whether only samples with the same first text were paired.

    labels: int | None = None
    labels_changed: int | None = None

    kl: float | None = None  # In nats a token.
    top1_agreement: float | None = None

    def rows(self) -> list[tuple[str, str]]:
        rows = []
        if self.least_cosine is not None:
            rows += [("Cosine", f"{self.least_cosine:.6f} to FP32's at the worst, {self.mean_cosine:.6f} on average")]
        if self.neighbours:
            rows += [("Neighbours", f"{self.neighbours_kept:.1%} of each sample's {self.neighbours} nearest are kept")]
        if self.ranked_pairs:
            which = "pairs of samples" + (" with the same query" if self.is_by_query else "")
            rows += [("Ranking", f"{self.ranking_agreement:.1%} of {self.ranked_pairs:,} {which} keep FP32's order")]
        if self.labels:
            rows += [("Labels", f"{self.labels_changed:,} of {self.labels:,} changed")]
        if self.kl is not None:
            rows += [("Tokens", f"KL {figure(self.kl)} nats a token; top-1 agrees on {self.top1_agreement:.1%}")]
        return rows


def of_embeddings(expected: Tensor, given: Tensor) -> Agreement:
    cosines = functional.cosine_similarity(expected.double(), given.double()).clamp(max=1)
    least, mean = float(cosines.min()), float(cosines.mean())
    count = min(_NEIGHBOURS, (len(expected) - 1) // 2)  # Among few samples, nearly all would be neighbours.
    if not count:
        return Agreement(least, mean)
    exact, rounded = (similarities(vectors[:MOST_COMPARED]) for vectors in (expected, given))
    # A repeated text ties with its twin, and either of the two is as good.
    is_kept = exact.gather(1, rounded.topk(count).indices) >= exact.topk(count).values[:, -1:] - 1e-6
    return Agreement(least, mean, count, float(is_kept.double().mean()))


def similarities(vectors: Tensor, rows: Sequence[int] | None = None) -> Tensor:
    """The cosines from these rows, or from all, to all. No row is near to itself."""
    unit, own = functional.normalize(vectors.double()), torch.tensor(rows or range(len(vectors)))
    return (unit[own] @ unit.T).scatter(1, own[:, None], -torch.inf)


def of_scores(expected: Tensor, given: Tensor, queries: Sequence[str]) -> Agreement:
    expected, given, queries = expected[:MOST_COMPARED], given[:MOST_COMPARED], queries[:MOST_COMPARED]
    numbers = {query: number for number, query in enumerate(queries)}
    groups = torch.tensor([numbers[query] for query in queries])
    is_ordered = expected[:, None] > expected
    in_a_query = is_ordered & (groups[:, None] == groups)
    is_by_query = all(queries) and bool(in_a_query.any())
    pairs = in_a_query if is_by_query else is_ordered
    kept = float((given[:, None] > given)[pairs].double().mean()) if pairs.any() else None
    return Agreement(ranked_pairs=int(pairs.sum()), ranking_agreement=kept, is_by_query=is_by_query)
