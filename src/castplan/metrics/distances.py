"""The metrics that judge what a user reads from an output: a distribution, a direction, a class or a score."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from castplan.base.errors import CastplanError, figure, first_few
from castplan.metrics.pieces import by_row

_FEWEST_MOVES = 3  # If no row of n moves, the true share may still be 3 / n.


def _kl(want: Tensor, got: Tensor) -> Tensor:
    """The divergence in nats. A class that FP32 rules out counts for nothing, and so does a row that rules out all."""
    exact, rounded = (logits.double().log_softmax(-1) for logits in (want, got))
    return (exact.exp() * (exact - rounded)).nan_to_num(0.0).sum(-1)


def _cosine(want: Tensor, got: Tensor) -> Tensor:
    """One minus the cosine. Two rows of zeros agree."""
    exact, rounded = (
        torch.nn.functional.normalize(rows.double().nan_to_num(0, 0, 0), dim=-1, eps=1e-300) for rows in (want, got)
    )
    return (exact - rounded).square().sum(-1) / 2  # Unlike 1 less the product, this has no noise near 0.


def _top1(want: Tensor, got: Tensor) -> Tensor:
    return (want.argmax(-1) != got.argmax(-1)).double()


def _absolute(want: Tensor, got: Tensor) -> Tensor:
    return (want.double() - got.double()).nan_to_num(0.0).abs()


# Each gives a distance for every vector along the last dimension, or for every number.
DISTANCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "kl": _kl,
    "cosine": _cosine,
    "top1": _top1,
    "absolute": _absolute,
}
AVERAGED = ("kl", "top1")  # For the others, the worst counts.


def distance(metric: str, want: Tensor, got: Tensor) -> float:
    distances = by_row(DISTANCES[metric], want, got)
    return max(float(distances.mean() if metric in AVERAGED else distances.max()), 0.0)


def has_rows(output: Any) -> bool:
    return isinstance(output, Tensor) and output.is_floating_point() and output.dim() > 0 and output.shape[-1] > 1


def check_metric_fits(metric: object, judged: Sequence[tuple[str, Any]]) -> None:
    """`judged` are the outputs of one call that the metric would read, with their names."""
    floats = [(name, leaf) for name, leaf in judged if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if metric not in tuple(DISTANCES) or (floats and metric == "absolute") or any(has_rows(leaf) for _, leaf in floats):
        return
    needs = "float outputs" if metric == "absolute" else "float outputs with several numbers in their last dimension"
    described = [
        f"{name} is {getattr(leaf, 'dtype', type(leaf).__name__)} {list(getattr(leaf, 'shape', ()))}"
        for name, leaf in judged
    ]
    fitting = '"absolute" or "l2"' if floats else '"l2", which asks for equal integers, or a function'
    raise CastplanError(f'metric="{metric}" needs {needs}, and {first_few(described)}. Those that fit are {fitting}.')


def check_enough_rows(rows: int, tolerance: float | None) -> None:
    if tolerance and rows < (needed := math.ceil(_FEWEST_MOVES / tolerance)):
        raise CastplanError(
            f'metric="top1" needs {needed} rows to show a share of {figure(tolerance)}, and the samples have {rows}. '
            'Give more, or use metric="kl" or "logits", which need no such count.'
        )
