"""ONNX Runtime's integer kernels. None of them lets one row's answer depend on the others."""

from functools import partial
from pathlib import Path

import numpy
import onnx_ir as ir
import onnxruntime
from packaging.version import Version

from castplan.base.errors import CastplanError
from castplan.core.precisions import (
    INT4_BY_GROUP,
    INT4_BY_WIDE_GROUP,
    INT8_BY_GROUP,
    INT8_FIXED,
    OF_BYTES,
    WIDENED,
    Precision,
    Scheme,
)
from castplan.onnxlib.files import write_model
from castplan.onnxlib.integers import Layer, Spelling, array_of

VERSION = onnxruntime.__version__
FOR_LINEAR_LAYERS = tuple(map(Scheme, (INT8_BY_GROUP, *OF_BYTES, INT4_BY_GROUP)))
FOR_DECODERS = (*FOR_LINEAR_LAYERS, Scheme(INT4_BY_WIDE_GROUP))
FOR_CONVOLUTIONS = (Scheme(INT8_FIXED),)
WIDENING = (WIDENED,)
_EIGHT_BITS_IN_GROUPS = "1.23"  # 1.22 has the kernel for some x86 CPUs and shapes, and fails on the others.
_CONTRIB_DOMAIN = "com.microsoft"
_INPUTS_AS_BYTES = 4  # An `accuracy_level`.
_ZERO = 128  # The byte that stands for zero in a signed input.
_END = 2**62  # It stands for the end of an axis in a slice.


def why_missing(scheme: Scheme) -> str | None:
    if scheme.precision is INT8_BY_GROUP and Version(VERSION) < Version(_EIGHT_BITS_IN_GROUPS):
        return f"{scheme.name} needs ONNX Runtime {_EIGHT_BITS_IN_GROUPS} or newer, and this is {VERSION}."
    return None


def bytes_besides(precision: Precision, outputs: int) -> int:
    return 0


def write_sample(model: ir.Model, folder: Path, scheme: Scheme) -> Path:
    ForOnnxRuntime(model).spell_out()
    write_model(model, folder / "model.onnx")
    return folder / "model.onnx"


class ForOnnxRuntime(Spelling):
    def linear(self, layer: Layer) -> ir.Value:
        if layer.inputs == "FP32":
            return super().linear(layer)
        return self._in_groups(layer) if layer.inputs == "BY_GROUP" else self._of_bytes(layer)

    def convolution(self, layer: Layer) -> ir.Value:
        """Writes the layer as a product over each pixel's window. The runtime drops the transposes between such layers.

        ONNX Runtime has two integer convolutions of its own, but one is slow and the other rounds its result.
        """
        if layer.inputs != "FIXED" or layer.attributes.get_int("group") > 1:
            return super().convolution(layer)
        filters = array_of(layer.stored).transpose(2, 3, 1, 0)
        # With an even width, each tap keeps its own pairs of weights.
        even = numpy.pad(filters, [(0, 0), (0, 0), (0, filters.shape[2] % 2), (0, 0)])
        matrix = self.weight(f"{layer.stored.name}/windows", lambda: ir.Tensor(even.reshape(-1, even.shape[-1])))
        pixels = self.op("Transpose", self._as_bytes(layer)[0], perm=[0, 2, 3, 1], dtype=ir.DataType.UINT8)
        return self.op("Transpose", self._product(self._windows(pixels, layer), matrix, layer), perm=[0, 3, 1, 2])

    def keeps_signs(self, layer: Layer) -> bool:
        """`MatMulNBits` takes no signs, and a table that is tied to it must share its weight."""
        return layer.sizes[2] == 1 and layer.bits == 8 and layer.inputs != "BY_GROUP"

    def _in_groups(self, layer: Layer) -> ir.Value:
        if layer.bits == 8 and (why := why_missing(Scheme(INT8_BY_GROUP))):
            raise CastplanError(f"The plan's scheme {why} Upgrade it, or convert without the plan.")
        outputs, inputs, groups = layer.sizes
        scales = self.op("Reshape", self.cast(self.scales(layer)), self.whole(outputs, groups))
        sizes = {"K": inputs, "N": outputs, "bits": layer.bits, "block_size": inputs // groups}
        operands = layer.x, self.unsigned(layer), scales
        product = self.op("MatMulNBits", *operands, domain=_CONTRIB_DOMAIN, accuracy_level=_INPUTS_AS_BYTES, **sizes)
        return self.plus(product, layer.bias)

    def _of_bytes(self, layer: Layer) -> ir.Value:
        x, peaks = self._as_bytes(layer)
        matrix = self.op("Transpose", layer.stored, perm=[1, 0], dtype=ir.DataType.INT8)  # The runtime folds this.
        if peaks is None:
            return self._product(x, matrix, layer)
        return self.plus(self.op("Mul", self._product(x, matrix, layer._replace(bias=None)), peaks), layer.bias)

    def _as_bytes(self, layer: Layer) -> tuple[ir.Value, ir.Value | None]:
        """A row of zeros is divided by zero. Whatever bytes that gives, its result is multiplied by its peak again."""

        def as_bytes() -> tuple[ir.Value, ir.Value | None]:
            peaks = None if layer.inputs == "FIXED" else self.peaks(layer.x)
            x = layer.x if peaks is None else self.op("Div", layer.x, peaks)
            return self.op("QuantizeLinear", x, *self._step_and_zero(layer), dtype=ir.DataType.UINT8), peaks

        return self.once((layer.x, layer.inputs), as_bytes)

    def _step_and_zero(self, layer: Layer) -> tuple[ir.Value, ir.Value]:
        step, zero = (1, 0) if layer.inputs == "FIXED" else (1 / 127, _ZERO)
        return self.number(step), self.number(zero, ir.DataType.UINT8)

    def _product(self, x: ir.Value, matrix: ir.Value, layer: Layer) -> ir.Value:
        (step, zero), scales = self._step_and_zero(layer), self.op("Reshape", layer.scales, self.whole(-1))
        return self.op("MatMulIntegerToFloat", x, matrix, step, scales, zero, None, layer.bias, domain=_CONTRIB_DOMAIN)

    def _windows(self, pixels: ir.Value, layer: Layer) -> ir.Value:
        """What the filters see from each pixel of the result, along the last axis."""
        (_, width, *taps), op = array_of(layer.stored).shape, partial(self.op, dtype=ir.DataType.UINT8)
        pads, strides, dilations = (layer.attributes.get_ints(name) for name in ("pads", "strides", "dilations"))
        if any(padding := [0, *pads[:2], 0, 0, *pads[2:], width % 2]):
            pixels = op("Pad", pixels, self.whole(*padding))
        for axis, size, stride, dilation in reversed([*zip((1, 2), taps, strides, dilations, strict=True)]):
            bounds = [(tap * dilation, (tap + 1 - size) * dilation or _END, axis, stride) for tap in range(size)]
            if size > 1 or stride > 1:
                pixels = op("Concat", *(op("Slice", pixels, *map(self.whole, own)) for own in bounds), axis=3)
        return pixels
