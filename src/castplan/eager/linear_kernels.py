"""The kernels of a native plan, for the linear layers of a served model."""

from typing import Any

import torch

from castplan.eager.weights import PlannedWeight, read_operand
from castplan.kernels.kernel import Epilogue, Kernel
from castplan.planning.edits import Read
from castplan.planning.precisions import Precision
from castplan.torchlib._compat import plain_tensors
from castplan.torchlib.layers import Layer


def run_kernel(kernel: Kernel, precision: Precision, layer: Layer) -> Any:
    """Gives None for a call that the kernel cannot take, which the model's own op computes in the same precision."""
    x, matrix, bias, is_transposed, geometry = layer
    if geometry or not isinstance(matrix, PlannedWeight) or isinstance(x, PlannedWeight):
        return None
    with plain_tensors():
        fits = matrix.dim() == 2 and x.dim() >= 2 and x.dtype == torch.float32 and x.numel() > 0
        fits = fits and (bias is None or bias.shape == (matrix.shape[1 if is_transposed else 0],))
        rounds_its_own = precision.weights != precision.arithmetic
        fits = fits and (rounds_its_own or (matrix.dtype == getattr(torch, precision.weights) and matrix.scale == 1))
        # The plan may have been made on another CPU.
        if (
            not fits
            or not kernel.supports((), precision, matrix.device)
            or (x.requires_grad and torch.is_grad_enabled())
        ):
            return None
    read = Read(precision.arithmetic)
    bias = None if bias is None else read_operand(bias, read)
    return kernel.run(read_operand(x, read), matrix.prepared_for(kernel, is_transposed), bias, (), Epilogue()).float()
