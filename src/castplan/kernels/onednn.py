"""Convolutions and linear layers over weights that are laid out once for oneDNN, with what follows them fused in.

Convolutions work in the channels-last layout, which the ops between them keep. Their filters stay in that plain layout
too: oneDNN's own depends on the input's size, and at any other size a call would take up to fifty times as long.
"""

import math
from functools import cache
from typing import Any

import torch

from castplan.base.log import caught
from castplan.core.precisions import Precision
from castplan.kernels import _compat
from castplan.kernels.kernel import Epilogue, Kernel
from castplan.ops.layers import Geometry
from castplan.programs.program import Call

_ACTIVATIONS = {
    "": "none",
    "relu": "relu",
    "gelu": "gelu",
    "silu": "swish",
    "hardswish": "hardswish",
    "hardsigmoid": "hardsigmoid",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
}


class OneDnn(Kernel):
    name = "prepacked"
    needs = "a 2-D convolution or a linear layer, on a CPU for which oneDNN has kernels of that dtype"
    operators = ("mkldnn::_linear_pointwise", "mkldnn::_convolution_pointwise")

    def supports(self, geometry: Geometry, precision: Precision, device: torch.device) -> bool:
        return device.type == "cpu" and torch.backends.mkldnn.is_available() and _has_dtype(precision.arithmetic)

    def fuses(self, geometry: Geometry, epilogue: Epilogue) -> bool:
        if epilogue.addend is None:
            return epilogue.activation in _ACTIVATIONS
        if not geometry:
            return not epilogue.activation
        has_one_group = geometry[3:] == (1,)
        return has_one_group and epilogue.activation in ("", "relu")

    def prepare(self, weight: Any, bias: Any, geometry: Geometry) -> Any:
        if geometry:
            return weight.clone(memory_format=torch.channels_last)
        return _compat.reorder_matrix.default(weight.contiguous())

    def restore(self, prepared: Any) -> tuple[torch.Tensor, None]:
        return prepared.to_dense().contiguous(), None

    def run(self, activation: Any, prepared: Any, bias: Any, geometry: Geometry, epilogue: Epilogue) -> Any:
        if epilogue.addend is not None and not geometry:
            return _compat.onednn_linear.binary(activation, epilogue.addend, prepared, bias, "add")
        if epilogue.addend is not None:
            then: tuple[Any, ...] = "add", 1.0, epilogue.activation or None, [], None
            return _compat.onednn_convolution.binary(activation, epilogue.addend, prepared, bias, *geometry, *then)
        then = _ACTIVATIONS[epilogue.activation], [], epilogue.approximate if epilogue.activation == "gelu" else ""
        operator = _compat.onednn_convolution if geometry else _compat.onednn_linear
        return operator.default(activation, prepared, bias, *geometry, *then)

    def flops(self, call: Call) -> int:
        weight = call.args[2 if "add" in (argument for argument in call.args if isinstance(argument, str)) else 1]
        return 2 * call.result.numel() * math.prod(weight.shape[1:])


@cache
def _has_dtype(dtype: str) -> bool:
    matrix, kernel = torch.zeros(2, 2, dtype=getattr(torch, dtype), device="cpu"), OneDnn()
    try:
        kernel.run(matrix, kernel.prepare(matrix, None, ()), None, (), Epilogue())
    except RuntimeError:
        caught("oneDNN has no %s kernels for this CPU.", dtype)
        return False
    return True
