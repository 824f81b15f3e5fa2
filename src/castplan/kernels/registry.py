"""Finds the kernels, and holds their prepared weights."""

import pkgutil
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from castplan._pickles import stored_as
from castplan.core.precisions import FP32, Precision
from castplan.kernels.kernel import Kernel
from castplan.ops.casting import LOW
from castplan.ops.flops import flops_of
from castplan.ops.layers import Geometry
from castplan.programs.program import Call

for _file in pkgutil.iter_modules([str(Path(__file__).parent)]):
    import_module(f"{__package__}.{_file.name}")

KERNELS = {kernel.name: kernel() for kernel in Kernel.__subclasses__()}
_BY_OPERATOR = {operator: kernel for kernel in KERNELS.values() for operator in kernel.operators}


def available(geometry: Geometry, device: torch.device) -> list[tuple[Kernel, Precision]]:
    pairs = (
        (kernel, precision) for kernel in KERNELS.values() for precision in kernel.precisions if not precision.integers
    )
    return [(kernel, precision) for kernel, precision in pairs if kernel.supports(geometry, precision, device)]


def work_of(name: str, call: Call) -> tuple[int, bool]:
    """The FLOPs of a call that a dispatch mode sees, and whether it computes low or reads low weights."""
    kernel = _BY_OPERATOR.get(name)
    flops = kernel.flops(call) if kernel else flops_of(name, call)
    has_low_weights = kernel is not None and all(precision.weights != FP32 for precision in kernel.precisions)
    return flops, flops > 0 and (has_low_weights or getattr(call.args[0], "dtype", None) in LOW)


@stored_as("prepared weight")
class PreparedWeight(nn.Module):
    """Holds what a kernel prepared, which is opaque, and shows it in the state dict as a matrix and a bias."""

    def __init__(self, kernel: str, matrix: torch.Tensor, bias: torch.Tensor | None, geometry: Geometry) -> None:
        super().__init__()
        self.kernel, self.geometry = kernel, geometry
        self.shape, self.has_bias = tuple(matrix.shape), bias is not None
        self.packed = KERNELS[kernel].prepare(matrix, bias, geometry)
        formats = {getattr(torch, precision.weights) for precision in KERNELS[kernel].precisions}
        dtype = matrix.dtype if matrix.dtype in formats else formats.pop()
        self.nbytes = matrix.numel() * dtype.itemsize + (0 if bias is None else bias.nbytes)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        pairs = zip(("matrix", "bias"), KERNELS[self.kernel].restore(self.packed), strict=True)
        destination.update({prefix + name: tensor for name, tensor in pairs if tensor is not None})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        _, _, missing, *_ = rest
        if prefix + "matrix" in state:
            self.packed = KERNELS[self.kernel].prepare(
                state[prefix + "matrix"], state.get(prefix + "bias"), self.geometry
            )
        else:
            missing.append(prefix + "matrix")

    def __reduce__(self) -> Any:
        return PreparedWeight, (self.kernel, *KERNELS[self.kernel].restore(self.packed), self.geometry)
