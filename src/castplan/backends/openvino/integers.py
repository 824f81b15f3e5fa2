"""OpenVINO's integer kernels, and the patterns from which its CPU plugin makes them."""

import tempfile
from pathlib import Path

import numpy
import onnx_ir as ir

from castplan.backends.openvino.marks import save_marked
from castplan.backends.openvino.retype import retype_to_fp32
from castplan.backends.openvino.translate import openvino, translate
from castplan.core.precisions import (
    AS_CONVOLUTION,
    DEFAULT,
    FP32,
    INT4_BY_GROUP,
    INT4_BY_WIDE_GROUP,
    INT4_ROWS_BY_GROUP,
    INT8_BY_GROUP,
    INT8_FIXED,
    INT8_ROWS_BY_GROUP,
    OF_BYTES,
    WIDENED,
    WIDENED_ONCE,
    Inputs,
    Precision,
    Scheme,
)
from castplan.onnxlib.integers import Layer, Spelling, array_of
from castplan.onnxlib.nodes import FLOAT

VERSION = openvino.get_version()
# Without VNNI, its product of bytes is no faster than FP32's, but its convolution of bytes is.
_BYTES = [Scheme(precision, kernel) for precision in OF_BYTES for kernel in (DEFAULT, AS_CONVOLUTION)]
FOR_LINEAR_LAYERS = (Scheme(INT8_BY_GROUP), Scheme(INT8_ROWS_BY_GROUP), *_BYTES, Scheme(INT4_BY_GROUP))
FOR_DECODERS = (*FOR_LINEAR_LAYERS, Scheme(INT4_BY_WIDE_GROUP), Scheme(INT4_ROWS_BY_GROUP))
FOR_CONVOLUTIONS = (Scheme(INT8_FIXED),)
WIDENING = (WIDENED, WIDENED_ONCE)
_ZERO = 128  # The byte that stands for zero in a signed input.


def why_missing(scheme: Scheme) -> str | None:
    """The oldest OpenVINO that castplan takes has a kernel for every scheme."""
    return None


def bytes_besides(precision: Precision, outputs: int) -> int:
    """Bytes that are rounded by token have no sign, so each output stores what their zero adds."""
    return 4 * outputs if precision.integers and precision.integers.inputs is Inputs.BY_TOKEN else 0


def write_sample(model: ir.Model, folder: Path, scheme: Scheme) -> Path:
    ForOpenVino(model).spell_out()
    planned = retype_to_fp32(model) if scheme.precision.arithmetic != FP32 else {}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        save_marked(translate(model, Path(scratch)), planned, folder / "model.xml", scheme.kernel == WIDENED_ONCE)
    return folder / "model.xml"


class ForOpenVino(Spelling):
    """Inputs are always unsigned bytes. For signed ones, a CPU without VNNI would halve the weights."""

    def linear(self, layer: Layer) -> ir.Value:
        if layer.inputs in ("FP32", "BY_GROUP"):  # The plugin itself rounds the inputs, as the model's options say.
            return super().linear(layer)
        steps = self.steps(layer.x) if layer.inputs == "BY_TOKEN" else None
        product = self._as_convolution if layer.attributes.get_string("kernel") == AS_CONVOLUTION else self._as_matmul
        if steps is None:
            return product(self.rounded(layer), layer, layer.bias)

        def of_zeros() -> ir.TensorProtocol:
            sums = array_of(layer.stored).sum(1, dtype=numpy.int32) * array_of(layer.scales)[:, 0]
            return ir.Tensor((-_ZERO * sums).astype(numpy.float32))

        x = self.once((layer.x, layer.inputs), lambda: self._as_bytes(self.op("Div", layer.x, steps), -_ZERO))
        result = product(x, layer, self.weight(f"{layer.stored.name}/zeros", of_zeros))
        return self.plus(self.op("Mul", result, steps), layer.bias)

    def lookup(self, layer: Layer) -> ir.Value:
        """The plugin fuses the decoding into the lookup."""
        return self.op("Gather", self.matrix(layer), layer.x)

    def rounded(self, layer: Layer) -> ir.Value:
        if layer.inputs != "FIXED":
            return layer.x
        return self.once((layer.x, layer.inputs), lambda: self._as_bytes(layer.x, 0))

    def peaks(self, x: ir.Value) -> ir.Value:
        """Two passes that only read take less time here than one that writes the magnitudes."""
        most, least = (self.along(reduction, x, [-1]) for reduction in ("ReduceMax", "ReduceMin"))
        return self.op("Max", most, self.op("Neg", least))

    def keeps_signs(self, layer: Layer) -> bool:
        return True

    def _as_bytes(self, x: ir.Value, least: int) -> ir.Value:
        bounds = map(self.number, (least, least + 255, 0, 255))
        return self.op("FakeQuantize", x, *bounds, domain="org.openvinotoolkit", levels=256)

    def _as_matmul(self, x: ir.Value, layer: Layer, bias: ir.Value | None) -> ir.Value:
        return self.plus(self.op("MatMul", x, self.op("Transpose", self.matrix(layer), perm=[1, 0])), bias)

    def _as_convolution(self, x: ir.Value, layer: Layer, bias: ir.Value | None) -> ir.Value:
        """The rows become the pixels of one image."""
        outputs, inputs, _ = layer.sizes

        def as_image() -> ir.Value:
            return self.op("Transpose", self.op("Reshape", x, self.whole(1, 1, -1, inputs)), perm=[0, 3, 1, 2])

        numbers = self.op("Cast", self.reshaped(layer.stored, (outputs, inputs, 1, 1)), to=FLOAT)
        filters = self.op("Mul", numbers, self.reshaped(layer.scales, (outputs, 1, 1, 1)))
        result = self.op("Conv", self.once((x, "image"), as_image), filters)
        result = self.plus(result, bias and self.op("Reshape", bias, self.whole(1, outputs, 1, 1)))
        return self.with_last_size(self.op("Transpose", result, perm=[0, 2, 3, 1]), layer.x, outputs)
