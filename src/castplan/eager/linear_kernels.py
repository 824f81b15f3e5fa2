"""The faster kernels of a native plan, for the linear layers of a served model.

Each gives None for a call that it cannot take. The ordinary kernel then computes that call in the same precision.
"""

from functools import cache
from typing import Any

import torch

from castplan.eager.weights import PlannedWeight, value_of
from castplan.kernels import packed, prepacked
from castplan.torchlib._compat import plain_tensors


def run_packed(name: str, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    if (operands := _operands(name, args, kwargs)) is None:
        return None
    activation, matrix, bias = operands
    result = packed.KERNEL(activation, matrix.laid_out(packed.PackedWeight, transposed=name != "aten::linear"))
    return result if bias is None else result.add_(value_of(bias))


def run_prepacked(dtype: torch.dtype, name: str, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    if (operands := _operands(name, args, kwargs)) is None or not _has_prepacked_kernel(dtype):
        return None
    activation, matrix, bias = operands
    transposed = name != "aten::linear"
    with plain_tensors():
        is_plain_bias = bias is None or bias.shape == (matrix.shape[transposed],)
        if matrix.dtype != dtype or matrix.scale != 1 or not is_plain_bias:
            return None
        if isinstance(bias, PlannedWeight):
            bias = bias.stored() if bias.scale == 1 else bias.value()
    weight = matrix.laid_out(prepacked.PrepackedWeight, transposed)
    return prepacked.linear(activation.to(dtype), weight, None if bias is None else bias.to(dtype)).float()


def _operands(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[torch.Tensor, PlannedWeight, Any] | None:
    if kwargs or name not in packed.LAYOUTS:
        return None
    operands: Any = (*args[1:], args[0]) if name == "aten::addmm" else (*args, None)[:3]
    activation, matrix, bias = operands
    with plain_tensors():
        fits = isinstance(matrix, PlannedWeight) and matrix.dim() == 2 and matrix.is_cpu
        fits = fits and activation.dim() >= 2 and activation.dtype == torch.float32 and activation.numel() > 0
    if not fits or isinstance(activation, PlannedWeight) or (activation.requires_grad and torch.is_grad_enabled()):
        return None
    return activation, matrix, bias


@cache
def _has_prepacked_kernel(dtype: torch.dtype) -> bool:
    """The plan may have been made on another CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    matrix = torch.zeros(2, 2, dtype=dtype, device="cpu")
    try:
        prepacked.linear(matrix, prepacked.PrepackedWeight(matrix).packed, None)
    except RuntimeError:
        return False
    return True
