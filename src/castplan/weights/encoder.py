"""Encodes the weights that read one input as integers, with whatever the samples show to help."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from castplan.core.precisions import ROTATION, Inputs, Integers, Precision
from castplan.weights.channels import FEWEST_ROWS, Channels, evenly, extremes_of, split_for_judging
from castplan.weights.feedback import Feedback, second_moments
from castplan.weights.recipes import Columns, best_recipe
from castplan.weights.rounding import in_groups, limits_of, nearest, packed, scales_for, within_pair_limit
from castplan.weights.shaping import Shaping, noise_of, rotation_for

_ROWS_OF_WEIGHTS = 128  # So many stand for a matrix while shapings are compared.
_PIECE = 1 << 23  # The most weights that are in FP32 at once.


class Encoded(NamedTuple):
    """One weight. Its layer computes `rounded_inputs(shaping.of(x)) @ (stored * scales).T + offset + its bias`."""

    stored: Tensor  # As (outputs, inputs, ...), whichever way the model has it.
    scales: Tensor  # As (outputs, groups).
    gain: Tensor | None = None
    shift: Tensor | None = None
    rotation: Tensor | None = None
    offset: Tensor | None = None
    axes: Tensor | None = None  # If the model has it the other way round, the order that turns `stored` back.

    @property
    def shaping(self) -> Shaping:
        return Shaping(self.gain, self.shift, self.rotation)

    def to(self, device: torch.device, copy: bool = False) -> "Encoded":
        parts: Any = (None if part is None else part.to(device, copy=copy) for part in self)
        return Encoded(*parts)

    def fits(self, shape: Sequence[int], precision: Precision) -> bool:
        """Whether these parts are those of a weight of this shape, as the model has it."""
        integers, (outputs, width, *taps) = precision.integers, shape if self.axes is None else shape[::-1]
        assert integers is not None
        stored, scales = (outputs, width * integers.bits // 8, *taps), (outputs, width // (integers.group or width))
        if self.scales is None or (self.gain is None and integers.inputs is Inputs.FIXED):
            return False
        if (self.rotation is not None) != integers.is_rotated:
            return False
        if self.offset is None and (self.gain is not None or self.shift is not None):
            return False
        sizes = zip(self, (stored, scales, (width,), (width,), (ROTATION, ROTATION), (outputs,)), strict=False)
        return all(part is None or part.shape == size for part, size in sizes)


def part_names(weight: str, scheme: str) -> list[str]:
    """The name of each part in a state dict. It has the scheme, so that no other plan's parts can be loaded."""
    stem = f"{weight}_{scheme.replace(' ', '_')}"
    return [stem, *(f"{stem}_{part}" for part in Encoded._fields[1:])]


class Seen(NamedTuple):
    """The input in the samples."""

    rows: Tensor  # Some of the input's rows.
    least: Tensor  # Each channel's least and greatest value are over all the rows.
    most: Tensor


class _Learnt(NamedTuple):
    from_some: Channels  # What most of the rows show.
    unseen: Tensor  # Some of the other rows, to judge that by.
    from_all: Channels


class Encoder:
    def __init__(self, weights: Mapping[str, Tensor], read: Callable[[], Seen] | None, is_table: bool) -> None:
        """The weights are (outputs, inputs, ...). With no `read`, or too few rows, they are rounded plainly."""
        self._weights, self._read, self._is_table = weights, read, is_table
        self._shapings: dict[Integers, Shaping] = {}

    @property
    def is_calibrated(self) -> bool:
        return self._learnt is not None

    def shaping(self, integers: Integers) -> Shaping:
        if integers not in self._shapings and self._learnt is not None:
            from_some, unseen, from_all = self._learnt
            recipe = best_recipe(from_some, self._columns, unseen, integers)
            self._shapings[integers] = recipe.shaping(from_all, self._columns, integers)
        return self._shapings.get(integers, Shaping(rotation=rotation_for(integers)))

    def noise(self, name: str, outputs: Tensor, rows: Tensor, integers: Integers) -> Tensor:
        """The mean square of the error in some of a layer's outputs, for these inputs."""
        matrix, channels = _as_matrix(self._weights[name][outputs.to(self._weights[name].device)]), self._channels
        return noise_of(matrix, rows, self.shaping(integers), channels, integers)

    def noise_in_lookups(self, rows: Tensor, integers: Integers) -> Tensor:
        """The mean square of the error in each column of these rows of a table."""
        shaping = self.shaping(integers)
        matrix = shaping.made_up_for(rows[:, None])
        steps = scales_for(matrix, integers).square().mean(0).repeat_interleave(integers.group or rows.shape[1])
        return steps / 12 * (1 if shaping.gain is None else shaping.gain.square())

    def encode(self, integers: Integers) -> dict[str, Encoded]:
        shaping, channels, feedback = self.shaping(integers), self._channels, None
        if self._read and channels and channels.damping:
            rows = shaping._replace(shift=None).of(self._read().rows.sub_(channels.mean))
            feedback = Feedback(second_moments(rows), channels.damping)

        def encoded(weight: Tensor) -> Encoded:
            pieces = weight.split(max(_PIECE // weight[0].numel(), 1))
            parts = [_encoded(piece, integers, shaping, channels, feedback) for piece in pieces]
            stored, scales, offsets = zip(*parts, strict=True)
            return Encoded(torch.cat(stored), torch.cat(scales), *shaping, torch.cat(offsets) if channels else None)

        return {name: encoded(weight) for name, weight in self._weights.items()}

    @property
    def _channels(self) -> Channels | None:
        return None if self._learnt is None else self._learnt.from_all

    @cached_property
    def _learnt(self) -> _Learnt | None:
        seen = self._read() if self._read else None
        if seen is None or len(seen.rows) < FEWEST_ROWS:
            return None
        learning, unseen = split_for_judging(seen.rows)
        from_some = Channels.of(learning)
        # Feedback makes a row wrong in ways that only its product cannot see, and a lookup would.
        from_some = from_some if self._is_table else from_some.with_feedback(learning, unseen)
        extremes = extremes_of(seen.rows, from_some.median)
        from_all = replace(from_some, least=seen.least, most=seen.most, mean=seen.rows.mean(0), extremes=extremes)
        return _Learnt(from_some, unseen.clone(), from_all)

    @cached_property
    def _columns(self) -> Columns:
        rows = torch.cat(
            [_as_matrix(evenly(weight, 8 * _ROWS_OF_WEIGHTS)).flatten(0, 1) for weight in self._weights.values()]
        )
        return Columns(evenly(rows, _ROWS_OF_WEIGHTS)[:, None], rows.abs().amax(0), rows.square().mean(0).sqrt())


def _encoded(
    weight: Tensor, integers: Integers, shaping: Shaping, channels: Channels | None, feedback: Feedback | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The stored integers, their scales and the offset, for some rows of a weight."""
    matrix = _as_matrix(weight)
    shaped = shaping.made_up_for(matrix)
    scales = scales_for(shaped, integers)
    if feedback is None:
        numbers = nearest(shaped, scales, integers)
    else:
        steps = scales[..., None].expand_as(in_groups(matrix, integers)).reshape(matrix.shape)
        numbers = feedback.rounded(shaped.flatten(0, 1), steps.flatten(0, 1), limits_of(integers)).view(matrix.shape)
    numbers = within_pair_limit(numbers) if integers.multiplies_bytes else numbers
    offset = torch.zeros(len(matrix))
    if channels is not None:  # The layer then gives just what FP32 does for the mean input.
        rounded = (in_groups(numbers, integers) * scales[..., None]).view(matrix.shape)
        offset = matrix.sum(1) @ channels.mean - rounded.sum(1) @ shaping.of(channels.mean)
    stored = packed(numbers.mT.reshape(weight.shape), integers).contiguous()
    return stored, scales.half() if integers.group else scales, offset


def _as_matrix(weight: Tensor) -> Tensor:
    return weight.detach().to("cpu", torch.float32).reshape(*weight.shape[:2], -1).mT.contiguous()
