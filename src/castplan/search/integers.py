"""The integer options of a search: what each costs, and the error that it is expected to add."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from castplan.core.precisions import Precision, Scheme
from castplan.search.calibration import Calibration, Group
from castplan.weights.channels import evenly

NEAR_TIE = 1.01  # A scheme that takes no more than this many times the floats' time may still win, by being smaller.


class Influence(NamedTuple):
    """What the backward passes showed of one layer."""

    rows: torch.Tensor  # Inputs, or for a lookup results, each as often as it matters.
    by_output: torch.Tensor  # What an error with a mean square of 1 in each output adds to the model's.


@dataclass(frozen=True, eq=False)
class IntegerSite:
    group: Group
    costs: Mapping[Scheme, float]  # What all its layers cost in one call, in the unit of its family.
    calibration: Calibration

    def error(self, precision: Precision, influences: Mapping[int, Influence] | None) -> float:
        """With no `influences`, the error is the square of the relative error in the layers' own results."""
        if influences is None:
            return sum(self._error(op, precision, self._own_influence(op)) for op in self.group.names)
        return sum(self._error(op, precision, influences[op]) for op in self.group.names if op in influences)

    def _error(self, op: int, precision: Precision, influence: Influence) -> float:
        encoder, (rows, by_output), integers = self.group.encoder, influence, precision.integers
        assert integers is not None
        if op not in self.group.layers:
            return float(encoder.noise_in_lookups(rows, integers) @ by_output)
        rows = rows[:, : self.group.width]  # A grouped convolution reads some of the channels.
        noise = encoder.noise(self.group.names[op], in_proportion(by_output), rows, integers)
        return float(noise.mean() * by_output.sum())

    def _own_influence(self, op: int) -> Influence:
        rows, layer = self.calibration.some_rows(self.group, op), self.group.layers.get(op)
        if layer is None:
            return Influence(rows, 1 / rows.square().mean(0).sum().clamp(min=1e-30).expand(rows.shape[1]))
        weight = evenly(layer.weight.t() if layer.is_transposed else layer.weight, 128).detach().cpu()
        outputs = self.group.shapes[self.group.names[op]][0]
        weight_squares = weight.reshape(*weight.shape[:2], -1).square().sum(2).mean(0)
        size = weight_squares @ rows[:, : self.group.width].square().mean(0)
        return Influence(rows, 1 / (outputs * size).clamp(min=1e-30).expand(outputs))


def in_proportion(weights: torch.Tensor, count: int = 96) -> torch.Tensor:
    """Indices, each about as often as its share of the weights asks."""
    totals = weights.double().cumsum(0)
    return torch.searchsorted(totals, (torch.arange(count) + 0.5) / count * totals[-1]).clamp(max=len(weights) - 1)


def worth_measuring(seconds: Mapping[Scheme, float], in_floats: float) -> dict[Scheme, float]:
    """Each precision's best kernel, if it keeps up with floats. A size limit may need the best of each width anyway."""
    by_speed = sorted(seconds, key=seconds.__getitem__, reverse=True)
    best = {scheme.precision: scheme for scheme in by_speed}.values()
    of_each_width = {scheme.precision.weights: scheme for scheme in by_speed}.values()
    return {
        scheme: seconds[scheme]
        for scheme in seconds
        if scheme in of_each_width or (scheme in best and seconds[scheme] <= NEAR_TIE * in_floats)
    }
