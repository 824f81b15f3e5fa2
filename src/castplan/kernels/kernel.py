"""What a kernel is: one way to run a layer over weights that are prepared in advance."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from castplan.core.precisions import KERNEL_PRECISIONS, Precision
from castplan.ops.casting import emulated
from castplan.ops.layers import Geometry
from castplan.programs.program import Call


class Epilogue(NamedTuple):
    """What follows a layer, for a kernel that can do it in the same pass. The sum comes first."""

    addend: Any = None
    activation: str = ""  # The name of an ATen op, such as "relu".
    approximate: str = "none"  # The option of "gelu".


class Kernel:
    """A subclass in a file of this package is found by itself. Its name needs a row in `KERNEL_PRECISIONS`.

    `prepare`, `restore` and `run` must do nothing but call operator overloads and tensor methods, because graphs and
    files get them by tracing with `fx.Proxy`. The operator that reads the prepared weight takes the activation as its
    first tensor, and gives a result of the activation's dtype.
    """

    name: str
    needs: str  # What `supports` asks for, in words that can follow "which needs".
    operators: Collection[str]  # The operators that `run` calls.
    prepares_bias = False  # Whether `prepare` can take the bias, which saves `run` a pass.
    # How many times slower than FP32 it may be on a few rows and still be chosen, for its gain on a single row.
    few_rows_allowance: float | None = None
    row_step = 1  # A prepared matrix takes the memory of one whose rows are padded to a multiple of this.

    @property
    def precisions(self) -> list[Precision]:
        return KERNEL_PRECISIONS[self.name]

    def supports(self, geometry: Geometry, precision: Precision, device: torch.device) -> bool:
        raise NotImplementedError

    def fuses(self, geometry: Geometry, epilogue: Epilogue) -> bool:
        return False

    def prepare(self, weight: Any, bias: Any, geometry: Geometry) -> Any:
        """The weight comes as (out, in, ...), in the format of the precision's weights or in FP32."""
        raise NotImplementedError

    def restore(self, prepared: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The inverse of `prepare`, with the weight in the format of the precision's weights."""
        raise NotImplementedError

    def rounded(self, weight: torch.Tensor) -> torch.Tensor:
        """The values that it computes with."""
        return self.restore(self.prepare(weight, None, ()))[0]

    def run(self, activation: Any, prepared: Any, bias: Any, geometry: Geometry, epilogue: Epilogue) -> Any:
        """The activation and the bias come in the format of the precision's arithmetic."""
        raise NotImplementedError

    def emulate(self, activation: Any, weight: Any, bias: Any, geometry: Geometry, precision: Precision) -> Any:
        """What `run` gives for these FP32 operands, computed on any device with FP32 kernels."""
        weight, arithmetic = weight.to(getattr(torch, precision.weights)), getattr(torch, precision.arithmetic)
        operands = [None if operand is None else operand.to(arithmetic) for operand in (activation, weight, bias)]
        options = dict(zip(("padding", "stride", "dilation", "groups"), geometry, strict=False))
        return emulated(functional.conv2d if geometry else functional.linear, operands, options)

    def flops(self, call: Call) -> int:
        """The work in one call of one of its operators."""
        return 2 * call.result.numel() * call.args[0].shape[-1]
