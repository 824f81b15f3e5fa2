"""Linear layers over float16 weights that are packed for FBGEMM. Activations and sums stay FP32."""

import platform
from typing import Any

import torch

from castplan.core.precisions import Precision
from castplan.kernels._compat import call_on_pack
from castplan.kernels.kernel import Epilogue, Kernel
from castplan.ops.layers import Geometry

quantized = torch.ops.quantized
_LINEAR = quantized.linear_dynamic_fp16.default


class FbgemmFloat16(Kernel):
    name = "packed-float16"
    needs = "a linear layer on an x86 CPU"
    operators = ("quantized::linear_dynamic_fp16",)
    prepares_bias = True
    # On a prompt it ties with oneDNN's FP32 kernel, and with half the bytes it decodes twice as fast.
    few_rows_allowance = 1.2
    row_step = 512

    def supports(self, geometry: Geometry, precision: Precision, device: torch.device) -> bool:
        # The AArch64 build of torch has this engine too, and dies of an illegal instruction in it on a Neoverse N1.
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        return not geometry and device.type == "cpu" and is_x86 and torch.backends.quantized.engine in ("x86", "fbgemm")

    def prepare(self, weight: Any, bias: Any, geometry: Geometry) -> Any:
        return quantized.linear_prepack_fp16.default(
            weight.float().contiguous(), None if bias is None else bias.clone()
        )

    def restore(self, prepared: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        matrix, bias = quantized.linear_unpack_fp16.default(prepared)
        return matrix.half(), bias

    def run(self, activation: Any, prepared: Any, bias: Any, geometry: Geometry, epilogue: Epilogue) -> Any:
        result = call_on_pack(_LINEAR, activation, prepared)
        return result if bias is None else result.add_(bias)
