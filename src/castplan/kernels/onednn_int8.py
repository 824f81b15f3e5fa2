"""Linear layers that multiply bytes, over int8 weights that are laid out once for oneDNN."""

import platform
from typing import Any

import torch

from castplan.core.precisions import PREPACKED_INT8, Inputs, Integers, Precision
from castplan.kernels import _compat
from castplan.kernels.kernel import Epilogue, Kernel
from castplan.ops.layers import Geometry
from castplan.weights.layers import LARGEST_BYTE, LARGEST_SIGNED, SMALLEST_PEAK

_ZERO = 128  # The byte that stands for zero in a signed input.
_HALF = 0.5  # A cast to bytes rounds down.


class OneDnnInt8(Kernel):
    """It has `as_bytes` and `product` in place of `run`, so that layers which read one input round it once."""

    name = PREPACKED_INT8
    needs = "a linear layer on an x86 CPU"
    operators = ("onednn::qlinear_pointwise",)

    def supports(self, geometry: Geometry, precision: Precision, device: torch.device) -> bool:
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        return not geometry and device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()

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
        then: tuple[Any, ...] = (
            epilogue.activation or "none",
            [],
            epilogue.approximate if epilogue.activation == "gelu" else "",
        )
        zero, own_bias = (0, bias) if steps is None else (_ZERO, None)
        operands = x.contiguous(), 1.0, zero, prepared, scales, zeros, own_bias
        result = _compat.int8_linear.default(*operands, 1.0, 0, torch.float32, *then)
        if steps is None:
            return result
        return result.mul_(steps) if bias is None else bias.addcmul(result, steps)
