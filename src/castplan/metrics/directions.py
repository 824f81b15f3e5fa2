"""Random directions of the outputs, along which a small change has the mean square that a metric would give it."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from castplan.inputs.episodes import Steps
from castplan.metrics.outputs import Metric, logits_among, named_outputs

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
    logits = logits_among([name for name, _ in named], metric)
    found = []
    for name, output in named if metric in _WITH_DIRECTIONS else ():
        if output.is_floating_point() and output.numel():
            noise = torch.randn(output.shape, generator=random).to(output)
            values = torch.atleast_1d(output.detach())
            direction = _direction(values, noise.view_as(values), str(metric), name in logits, scales.get(name, 0.0))
            found.append((output, direction.nan_to_num(0, 0, 0).view_as(output)))
    return found


def _direction(values: torch.Tensor, noise: torch.Tensor, metric: str, are_logits: bool, scale: float) -> torch.Tensor:
    finite, rows = values.nan_to_num(0, 0, 0), values.numel() // values.shape[-1]
    if metric == "absolute":
        return noise * math.sqrt(2 * math.log(1 + values.numel()) / values.numel())  # The largest of so many errors.
    if metric == "cosine":
        return noise / finite.norm(dim=-1, keepdim=True) / math.sqrt(2 * rows)
    relative = noise / max(float(finite.double().norm()), scale * math.sqrt(values.numel()))
    if not are_logits:
        return relative * (metric not in ("kl", "top1"))
    probabilities = values.softmax(-1)
    weighted = probabilities.sqrt() * noise
    spread = (weighted - probabilities * weighted.sum(-1, keepdim=True)) / math.sqrt(rows)
    return {"kl": spread / math.sqrt(2), "top1": spread}.get(metric, relative + _MOVED * spread)
