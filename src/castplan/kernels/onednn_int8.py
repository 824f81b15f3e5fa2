"""Layers that multiply bytes, over int8 weights that are laid out once for oneDNN.

A convolution is a linear layer over each pixel's window. oneDNN's own is fast at only one size of image.
"""

import platform
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from castplan.core.precisions import PREPACKED_INT8, Inputs, Integers, Precision
from castplan.kernels import _compat
from castplan.kernels.kernel import Epilogue, Kernel
from castplan.ops.layers import Geometry
from castplan.weights.layers import LARGEST_BYTE, LARGEST_SIGNED, SMALLEST_PEAK

_ZERO = 128  # The byte that stands for zero in a signed input.
_HALF = 0.5  # A cast to bytes rounds down.


class OneDnnInt8(Kernel):
    """This kernel has `as_bytes` and `product` in place of `run`, so that layers which read one input round it once."""

    name = PREPACKED_INT8
    needs = "a linear layer or a 2-D convolution of one group, on an x86 CPU"
    operators = ("onednn::qlinear_pointwise",)

    def supports(self, geometry: Geometry, precision: Precision, device: torch.device) -> bool:
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        has_one_group = not geometry or geometry[3] == 1
        return has_one_group and device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()

    def fuses(self, geometry: Geometry, epilogue: Epilogue) -> bool:
        return epilogue.addend is None and epilogue.activation in ("", "relu", "gelu")

    def prepare(self, weight: Any, bias: Any, geometry: Geometry) -> Any:
        return _compat.prepack_int8.default(weight.contiguous(), None)

    def restore(self, prepared: Any) -> tuple[torch.Tensor, None]:
        return prepared.to_dense().t().contiguous(), None

    def as_bytes(self, x: Any, integers: Integers) -> tuple[Any, Any]:
        """The bytes, and each row's step unless that is fixed."""
        if integers.inputs is Inputs.FIXED:
            return x.add(_HALF).clamp_(0, LARGEST_BYTE).to(torch.uint8), None
        steps = x.abs().amax(-1, True).clamp_min(SMALLEST_PEAK).div(LARGEST_SIGNED)
        return x.div(steps).add_(_ZERO + _HALF).to(torch.uint8), steps

    def product(self, rounded: tuple[Any, Any], prepared: Any, scales: Any, bias: Any, epilogue: Epilogue) -> Any:
        """Only fixed scales allow an epilogue, since a row's step has to come before it."""
        (x, steps), scales = rounded, scales.flatten()
        zeros = scales.new_zeros([1], dtype=torch.int64)
        algorithm = epilogue.approximate if epilogue.activation == "gelu" else ""
        then: tuple[Any, ...] = epilogue.activation or "none", [], algorithm
        zero, own_bias = (0, bias) if steps is None else (_ZERO, None)
        operands = x.contiguous(), 1.0, zero, prepared, scales, zeros, own_bias
        result = _compat.int8_linear.default(*operands, 1.0, 0, torch.float32, *then)
        if steps is None:
            return result
        return result.mul_(steps) if bias is None else bias.addcmul(result, steps)

    def convolution(self, rounded: tuple[Any, Any], shape: Sequence[int], geometry: Geometry, *rest: Any) -> Any:
        """The `rest` is as for `product`, with filters of this shape that were prepared `as_rows`."""
        return self.product((_windows(rounded[0], shape, geometry), None), *rest).permute(0, 3, 1, 2)


def as_rows(stored: torch.Tensor) -> torch.Tensor:
    """Filters become a matrix, tap after tap. Each tap has an even width, so that it keeps its own pairs of weights."""
    if stored.dim() == 2:
        return stored
    return functional.pad(stored.movedim(1, -1), (0, stored.shape[1] % 2)).flatten(1)


def from_rows(matrix: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    outputs, width, *taps = shape
    return matrix.view(outputs, *taps, -1)[..., :width].movedim(-1, 1).contiguous()


def _windows(images: Any, shape: Sequence[int], geometry: Geometry) -> Any:
    """What the filters see from each pixel of the result, along the last axis."""
    (_, width, *taps), ((rows, columns), strides, dilations, _) = shape, geometry
    x, aten = images.permute(0, 2, 3, 1), torch.ops.aten
    if any(padding := [0, width % 2, columns, columns, rows, rows]):
        x = aten.constant_pad_nd.default(x, padding)
    for axis, size, stride, dilation in zip((1, 2), taps, strides, dilations, strict=True):
        x = aten.slice.Tensor(x.unfold(axis, (size - 1) * dilation + 1, stride), -1, None, None, dilation)
    return x.permute(0, 1, 2, 4, 5, 3).flatten(3)
