"""What a user reads from each row of a batch: an embedding, a score or a label."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from castplan.base.embeddings import EMBEDDING, TOKEN_STATES
from castplan.metrics.distances import AVERAGED, DISTANCES

_MOST_NUMBERS = 1 << 21  # Every trial is compared, so a larger output is not gone through again row by row.


@dataclass(frozen=True, eq=False)
class Answers:
    """What each row answered. This is far smaller than the outputs, so it is kept for every batch."""

    rows: int
    errors: Tensor | None = None  # Each row's own, if the metric has one.
    kind: Literal["embedding", "score", "label"] | None = None
    expected: Any = None  # For each row, FP32's vector, its score, or its label or labels.
    given: Any = None


def unread_among(names: Collection[str]) -> Collection[str]:
    """An embedder's token states count only through the embedding that is pooled from them."""
    return TOKEN_STATES if EMBEDDING in names else ()


def answers_in(name: str, want: Tensor, got: Tensor, metric: object, are_logits: bool) -> Answers:
    """`want` and `got` are float outputs of one shape, with rows along their first dimension."""
    if want.numel() > _MOST_NUMBERS or want.layout != torch.strided:
        return Answers(len(want))
    want, got = (tensor.detach().cpu().float() for tensor in (want, got))
    errors = _errors_by_row(want, got, metric)
    if are_logits and want.dim() > 1 and want.numel() == len(want):
        return Answers(len(want), errors, "score", want.flatten(), got.flatten())
    if are_logits and want.dim() > 1 and want.shape[-1] > 1:
        return Answers(len(want), errors, "label", want.argmax(-1), got.argmax(-1))
    if want.dim() == 2 and (name == EMBEDDING or metric == "cosine"):
        # Either may be a view, which would keep all the token states alive.
        return Answers(len(want), errors, "embedding", want.clone(), got.clone())
    return Answers(len(want), errors)


def _errors_by_row(want: Tensor, got: Tensor, metric: object) -> Tensor | None:
    def by_row(tensor: Tensor) -> Tensor:
        return tensor.reshape(len(want), -1)

    if metric in ("auto", "l2", "logits"):
        lost, whole = (
            torch.linalg.vector_norm(by_row(tensor.nan_to_num(0, 0, 0)), dim=1, dtype=torch.float64)
            for tensor in (got - want, want)
        )
        # A row near zero would otherwise always be the worst.
        return (lost / whole.clamp(min=whole.median() / 2)).nan_to_num(0)
    if not isinstance(metric, str) or metric not in DISTANCES or (want.dim() < 2 and metric != "absolute"):
        return None
    distances = by_row(DISTANCES[metric](want, got))
    return distances.mean(1) if metric in AVERAGED else distances.amax(1)
