"""Scales and integers for a matrix, and the way back. A matrix here is (outputs, taps of a filter, inputs)."""

import torch
from torch import Tensor
from torch.nn import functional

from castplan.core.precisions import FLOAT16, Integers

# Without VNNI, x86 adds the products of two neighbouring bytes in 16 bits, and saturates. With inputs of up to 255,
# that cannot happen while the two weights' sum stays within this. Most weights then keep all 8 bits.
LARGEST_PAIR = 128
_INT4_OFFSET = 8
_INT4_SHRINKING = (1.0, 0.92, 0.84)  # With 16 levels, clipping the largest weight can gain more than it loses.
_SMALLEST_FLOAT16 = 2.0**-24
_SMALLEST_FP32_SCALE = 2.0**-120


def limits_of(integers: Integers) -> tuple[int, int]:
    return (-127, 127) if integers.bits == 8 else (-8, 7)


def in_groups(matrix: Tensor, integers: Integers) -> Tensor:
    """As (outputs, groups, the weights that share a scale)."""
    return matrix.reshape(len(matrix), -1, integers.group or matrix[0].numel())


def scales_for(matrix: Tensor, integers: Integers) -> Tensor:
    """The scales, as (outputs, groups). No scale is zero, and those of groups are exact in float16."""
    groups = in_groups(matrix, integers)
    least, most = groups.amin(-1), groups.amax(-1)
    if integers.bits == 4:
        scales = _best_int4_scales(groups, torch.where(most > -least, most, least) / -_INT4_OFFSET)
    else:
        scales = torch.maximum(most, -least) / 127
    if integers.multiplies_bytes:
        scales = torch.maximum(scales, _pair_sums(matrix).abs().amax((1, 2))[:, None] / LARGEST_PAIR)
    if integers.group:
        scales = scales.clamp(-FLOAT16.largest, FLOAT16.largest).half().float()
    smallest = _SMALLEST_FLOAT16 if integers.group else _SMALLEST_FP32_SCALE
    return scales.masked_fill(scales.abs() < smallest, _SMALLEST_FLOAT16)


def _best_int4_scales(groups: Tensor, widest: Tensor) -> Tensor:
    """The scale's sign gives the sixteenth level to the side that has the largest weight."""
    options = torch.stack([widest * share for share in _INT4_SHRINKING])
    errors = [
        (groups / scales[..., None]).round_().clamp_(-8, 7).mul_(scales[..., None]).sub_(groups).norm(dim=-1)
        for scales in options
    ]
    return options.gather(0, torch.stack(errors).nan_to_num(0).min(0, keepdim=True).indices)[0]


def nearest(matrix: Tensor, scales: Tensor, integers: Integers) -> Tensor:
    """Plain rounding. The whole numbers are still floats."""
    return (in_groups(matrix, integers) / scales[..., None]).round_().clamp_(*limits_of(integers)).view(matrix.shape)


def within_pair_limit(numbers: Tensor) -> Tensor:
    """Rounding can take a pair a step or two past the limit, which the second of the two then gives up."""
    first, second = numbers[..., :-1:2], numbers[..., 1::2]
    second.clamp_(-LARGEST_PAIR - first, LARGEST_PAIR - first)
    return numbers


def _pair_sums(matrix: Tensor) -> Tensor:
    even = functional.pad(matrix, (0, 1)) if matrix.shape[-1] % 2 else matrix
    return even[..., ::2] + even[..., 1::2]


def packed(numbers: Tensor, integers: Integers) -> Tensor:
    """int8, or for 4 bits uint8 with two in a byte: each plus 8, and the first in the low half."""
    if integers.bits == 8:
        return numbers.to(torch.int8)
    unsigned = (numbers + _INT4_OFFSET).to(torch.uint8)
    return unsigned[..., ::2] | (unsigned[..., 1::2] << 4)


def unpacked(stored: Tensor) -> Tensor:
    """The whole numbers, as FP32."""
    if stored.dtype == torch.int8:
        return stored.float()
    halves = stored.bitwise_and(15), stored.div(16, rounding_mode="trunc")
    return torch.stack(halves, -1).flatten(-2).float().sub_(_INT4_OFFSET)


def decoded(stored: Tensor, scales: Tensor) -> Tensor:
    """`scales` has the leading sizes of `stored`, and then the groups."""
    numbers = unpacked(stored)
    return (numbers.reshape(*scales.shape, -1) * scales.float().unsqueeze(-1)).reshape(numbers.shape)
