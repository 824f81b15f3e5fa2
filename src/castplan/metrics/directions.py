"""Random directions of the outputs, along which a small change has the mean square that a metric would give it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from castplan.inputs.episodes import Steps
from castplan.metrics.answers import unread_among
from castplan.metrics.outputs import Metric, logits_among, named_outputs
from castplan.metrics.pieces import finite, in_pieces, norm

_MOVED = 0.35  # The probability that small errors of logits move, as a share of their spread under the softmax.
_WITH_DIRECTIONS = ("auto", "l2", "logits", "kl", "cosine", "top1", "absolute")


def directions_for(
    outputs: Any, metric: Metric, scales: Mapping[str, float], random: torch.Generator
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each float output with its direction. There are none for a metric that is not smooth in the outputs."""
    if isinstance(outputs, Steps):
        pairs = (pair for step in outputs for pair in directions_for(step, metric, scales, random))
        return [(output, direction / math.sqrt(len(outputs))) for output, direction in pairs]
    named = [(name, leaf) for name, leaf in named_outputs(outputs) if isinstance(leaf, torch.Tensor)]
    names = [name for name, _ in named]
    logits, unread = logits_among(names, metric), unread_among(names)
    found = []
    for name, output in named if metric in _WITH_DIRECTIONS else ():
        if output.is_floating_point() and output.numel() and name not in unread:
            values = torch.atleast_1d(output.detach())
            size = max(norm(finite, values), scales.get(name, 0.0) * math.sqrt(values.numel()))
            whole, direction = _Whole(size, values.numel(), name in logits), values.new_empty(values.shape)
            for piece, own in in_pieces(values, direction):
                noise = torch.randn(piece.shape, generator=random).to(piece)
                own.copy_(finite(_direction(piece, noise, str(metric), whole)))
            found.append((output, direction.view_as(output)))
    return found


class _Whole(NamedTuple):
    """The output that a piece is of."""

    norm: float
    elements: int
    is_logits: bool


def _direction(values: torch.Tensor, noise: torch.Tensor, metric: str, whole: _Whole) -> torch.Tensor:
    rows = whole.elements // values.shape[-1]
    if metric == "absolute":
        return noise * math.sqrt(2 * math.log(1 + whole.elements) / whole.elements)  # The largest of so many errors.
    if metric == "cosine":
        return noise / finite(values).norm(dim=-1, keepdim=True) / math.sqrt(2 * rows)
    relative = noise / whole.norm
    if not whole.is_logits:
        return relative * (metric not in ("kl", "top1"))
    probabilities = values.softmax(-1)
    weighted = probabilities.sqrt() * noise
    spread = (weighted - probabilities * weighted.sum(-1, keepdim=True)) / math.sqrt(rows)
    if metric in ("kl", "top1"):
        return spread / math.sqrt(2) if metric == "kl" else spread
    return relative + _MOVED * spread
