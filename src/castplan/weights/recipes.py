"""The few ways to shape an input, and the choice among them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from castplan.core.precisions import Inputs, Integers
from castplan.weights.channels import Channels
from castplan.weights.layers import LARGEST_BYTE
from castplan.weights.shaping import Shaping, noise_of, rotated, rotation_for

_STRENGTHS = (0.3, 0.5, 0.75)
ROOM = 1.25  # Fixed scales hold inputs that go this many times as far from the median as any sample did.
_WORTH_A_PASS = 0.9  # A gain or a shift takes time, so it must leave less than this share of the squared error.
_MIDDLE_BYTE = 128


class Columns(NamedTuple):
    """The weights that read an input."""

    some_rows: Tensor
    peaks: Tensor
    sizes: Tensor  # Each column's root mean square.


class Recipe(NamedTuple):
    strength: float = 0  # At 1 all the input's channels get one size, and at 0 they keep theirs.
    is_centred: bool = False
    by_peaks: bool = True  # Whether a channel's size is its peak, or else its standard deviation.

    def shaping(self, channels: Channels, columns: Columns, integers: Integers) -> Shaping:
        is_fixed, rotation = integers.inputs is Inputs.FIXED, rotation_for(integers)
        centre = channels.median if self.is_centred or is_fixed else torch.zeros_like(channels.median)
        above, below = (channels.most - centre).clamp(min=0), (centre - channels.least).clamp(min=0)
        reach = above + below if is_fixed else torch.maximum(above, below)
        # Where the input is not rounded, only what gets past the feedback matters.
        variance = channels.variance * (channels.remaining if integers.inputs is Inputs.FP32 else 1)
        of_weights, of_input = (columns.peaks, reach) if self.by_peaks else (columns.sizes, variance.sqrt())
        gain = (_floored(of_weights) / _floored(of_input)) ** self.strength
        gain = gain / gain.log().mean().exp()
        if is_fixed and rotation is not None:
            return _rotated_onto_bytes(gain, channels, rotation)
        if is_fixed:
            return _onto_bytes(gain, channels, reach)
        return Shaping(gain if self.strength else None, -centre * gain if self.is_centred else None, rotation)


def best_recipe(channels: Channels, columns: Columns, unseen: Tensor, integers: Integers) -> Recipe:
    """`unseen` are inputs that `channels` knows nothing of."""

    def loss(recipe: Recipe) -> float:
        shaping = recipe.shaping(channels, columns, integers)
        passes = 0 if integers.inputs is Inputs.FIXED else sum(part is not None for part in shaping[:2])
        return float(noise_of(columns.some_rows, unseen, shaping, channels, integers).sum()) / _WORTH_A_PASS**passes

    losses = {recipe: loss(recipe) for recipe in _recipes(integers)}
    best = min(losses, key=losses.__getitem__)
    uncentred = best._replace(is_centred=False)
    return uncentred if best.is_centred and loss(uncentred) <= losses[best] else best


def _recipes(integers: Integers) -> Iterator[Recipe]:
    is_centred = integers.inputs in (Inputs.BY_GROUP, Inputs.BY_TOKEN)
    by_peaks = integers.inputs is not Inputs.FP32 and not (integers.is_rotated and is_centred)
    yield from (Recipe(strength, is_centred, by_peaks) for strength in (0, *_STRENGTHS))
    if integers.inputs is not Inputs.FP32:
        yield Recipe(0.5, is_centred, not by_peaks)


def _floored(sizes: Tensor) -> Tensor:
    """A channel that was quiet in the samples would get a huge gain, and drown the others once it is not."""
    return sizes + sizes.mean() / 2 + torch.finfo(sizes.dtype).tiny ** 0.5


def _onto_bytes(gain: Tensor, channels: Channels, reach: Tensor) -> Shaping:
    """Each channel's spare levels go to the sides on which the input has spread. Its median falls on a level."""
    if channels.least.min() == 0 and (channels.least == 0).float().mean() > 0.5:  # As after a ReLU.
        return Shaping(gain * _to_fill(LARGEST_BYTE, channels.most * gain, channels))
    gain = gain * _to_fill(LARGEST_BYTE, reach * gain, channels)
    below = channels.median - channels.least
    spare = LARGEST_BYTE - ROOM * reach * gain
    level = ROOM * below * gain + spare * (below.sum() / reach.sum()).nan_to_num(0.5)
    return Shaping(gain, level.round() - channels.median * gain)


def _rotated_onto_bytes(gain: Tensor, channels: Channels, rotation: Tensor) -> Shaping:
    reach = rotated((channels.extremes - channels.median) * gain, rotation).abs()
    gain = gain * _to_fill(LARGEST_BYTE - _MIDDLE_BYTE, reach, channels)
    return Shaping(gain, rotated(torch.full_like(gain, _MIDDLE_BYTE), rotation) - channels.median * gain, rotation)


def _to_fill(levels: int, reach: Tensor, channels: Channels) -> Tensor:
    """The factor that brings the farthest reach to so many levels, less the room. An input may never have varied."""
    return levels / ROOM / torch.where(reach.max() > 0, reach.max(), channels.most.abs().max() + 1)
