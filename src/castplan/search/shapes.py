"""The work that each site with integer options does in a typical call, as a few small workloads that can be timed."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from castplan.core.precisions import Scheme
from castplan.inputs.episodes import part_to_time
from castplan.ops.layers import Geometry, layer_in
from castplan.programs.program import Call, Probe
from castplan.search.calibration import Group
from castplan.search.observe import Observed

# Beyond these, time grows in proportion, so a smaller workload is timed in the place of a larger one.
_MOST_ROWS, _MOST_OUTPUTS, _MOST_LAYERS, _MOST_IMAGES = 256, 4096, 3, 2
_FEW_ROWS = 8  # Up to here a call waits for its weights, so the exact number of rows hardly matters.


class LayerShape(NamedTuple):
    shape: tuple[int, ...]  # The weight's, as (outputs, inputs, ...).
    geometry: Geometry


class Workload(NamedTuple):
    input_shape: tuple[int, ...]
    layers: tuple[LayerShape, ...]


Timer = Callable[[Workload, Sequence[Scheme]], Mapping[Scheme, float]]


class Shapes(Probe):
    is_timing = True

    def __init__(self, observed: Observed, seconds_for_a_byte: float) -> None:
        """`seconds_for_a_byte` is what a weight takes to come from memory, which a small workload does not show."""
        self._graph, self._wanted = observed.program.graph, set(observed.program.encodable)
        self._for_a_byte, self._inputs = seconds_for_a_byte, defaultdict[int, Counter[torch.Size]](Counter)
        for number in observed.typical():
            observed.program.observe(part_to_time(observed.batches[number]), self)

    def on_op(self, op: int, call: Call) -> None:
        if op in self._wanted and (layer := layer_in(self._graph.ops[op].key.name, call)):
            self._inputs[op][layer.activation.shape] += 1

    def seconds(self, group: Group, schemes: Sequence[Scheme], timer: Timer) -> dict[Scheme, float]:
        """What the group's layers take inside the whole model."""
        together: dict[tuple[torch.Size, int], list[LayerShape]] = defaultdict(list)
        for op, layer in group.layers.items():
            for size, calls in self._inputs[op].items():
                together[size, calls].append(LayerShape(tuple(group.shapes[group.names[op]]), layer.geometry))
        seconds = dict.fromkeys(schemes, 0.0)
        for (size, calls), layers in together.items():
            workload, times_over = _smaller(size, layers)
            for scheme, alone in timer(workload, schemes).items():
                seconds[scheme] += calls * (times_over * alone + self._for_a_byte * _bytes_read(layers, scheme))
        return seconds


def _smaller(size: torch.Size, layers: Sequence[LayerShape]) -> tuple[Workload, float]:
    """The workload to time, and how many times as long the real one takes."""
    kept = tuple(LayerShape((min(shape[0], _MOST_OUTPUTS), *shape[1:]), own) for shape, own in layers[:_MOST_LAYERS])
    wider = sum(math.prod(layer.shape) for layer in layers) / sum(math.prod(layer.shape) for layer in kept)
    if layers[0].geometry:
        images = min(size[0], _MOST_IMAGES)
        return Workload((images, *size[1:]), kept), wider * size[0] / images
    rows = max(size[:-1].numel(), 1)
    timed = min(2 ** round(math.log2(rows)), _MOST_ROWS)
    return Workload((1, timed, size[-1]), kept), wider * (rows / timed if rows > _FEW_ROWS else 1)


def _bytes_read(layers: Sequence[LayerShape], scheme: Scheme) -> float:
    elements, integers = sum(math.prod(layer.shape) for layer in layers), scheme.precision.integers
    return integers.bytes_for(0, elements) if integers else elements * scheme.bytes_in_memory
