"""ONNX Runtime's integer kernels. None of them lets one row's answer depend on the others."""

import platform
from pathlib import Path

import onnx_ir as ir
import onnxruntime
from packaging.version import Version

from castplan.base.errors import CastplanError
from castplan.core.precisions import INT4_BY_GROUP, INT8_BY_GROUP, OF_BYTES, WIDENED, Precision, Scheme
from castplan.onnxlib.files import write_model
from castplan.onnxlib.integers import Layer, Spelling

VERSION = onnxruntime.__version__
FOR_LINEAR_LAYERS = tuple(map(Scheme, (INT8_BY_GROUP, *OF_BYTES, INT4_BY_GROUP)))
FOR_CONVOLUTIONS: tuple[Scheme, ...] = ()  # Its integer ones need bytes between the layers too.
WIDENING = (WIDENED,)
_EIGHT_BITS_IN_GROUPS = "1.23" if platform.machine().lower() in ("aarch64", "arm64") else "1.22"
_OWN = "com.microsoft"
_INPUTS_AS_BYTES = 4  # An `accuracy_level`.
_ZERO = 128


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

    def keeps_signs(self, layer: Layer) -> bool:
        """`MatMulNBits` takes no signs, and a table that is tied to it must share its weight."""
        return layer.sizes[2] == 1 and layer.bits == 8 and layer.inputs != "BY_GROUP"

    def _in_groups(self, layer: Layer) -> ir.Value:
        if layer.bits == 8 and (why := why_missing(Scheme(INT8_BY_GROUP))):
            raise CastplanError(f"The plan's scheme {why} Upgrade it, or convert without the plan.")
        outputs, inputs, groups = layer.sizes
        scales = self.op("Reshape", self.widened(self.scales(layer)), self.whole(outputs, groups))
        sizes = {"K": inputs, "N": outputs, "bits": layer.bits, "block_size": inputs // groups}
        operands = layer.x, self.unsigned(layer), scales
        product = self.op("MatMulNBits", *operands, domain=_OWN, accuracy_level=_INPUTS_AS_BYTES, **sizes)
        return self.plus(product, layer.bias)

    def _of_bytes(self, layer: Layer) -> ir.Value:
        """A row of zeros is divided by zero. Whatever bytes that gives, its result is multiplied by zero again."""
        is_fixed = layer.inputs == "FIXED"
        step, zero = self.number(1 if is_fixed else 1 / 127), self.number(0 if is_fixed else _ZERO, ir.DataType.UINT8)

        def as_bytes() -> tuple[ir.Value, ir.Value | None]:
            peaks = None if is_fixed else self.peaks(layer.x)
            x = layer.x if peaks is None else self.op("Div", layer.x, peaks)
            return self.op("QuantizeLinear", x, step, zero, dtype=ir.DataType.UINT8), peaks

        x, peaks = self.once((layer.x, layer.inputs), as_bytes)
        matrix = self.op("Transpose", layer.stored, perm=[1, 0], dtype=ir.DataType.INT8)  # It is done at loading.
        operands = x, matrix, step, self.op("Reshape", layer.scales, self.whole(-1)), zero, None
        if peaks is None:
            return self.op("MatMulIntegerToFloat", *operands, layer.bias, domain=_OWN)
        return self.plus(self.op("Mul", self.op("MatMulIntegerToFloat", *operands, domain=_OWN), peaks), layer.bias)
