"""Layers with integer weights in an ONNX graph. Each is one node at first, and is then spelt out for a runtime.

The nodes are `Linear` and `Convolution` of (x, stored, scales, bias), and `Lookup` of (indices, stored, scales).
They mean what the functions in `castplan.weights.layers` do.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy
import onnx_ir as ir

from .nodes import FLOAT, NodeWriter

DOMAIN = "castplan"
OLDEST_OPSET = 11  # It is the first that has `Round`.
_SMALLEST_PEAK = 1e-20
_AXES_AS_INPUT = {"ReduceMax": 18, "ReduceMin": 18, "Unsqueeze": 13}  # Before that opset, they are an attribute.


class Layer(NamedTuple):
    x: ir.Value
    stored: ir.Value
    scales: ir.Value
    bias: ir.Value | None
    attributes: Any

    @property
    def inputs(self) -> str:
        """The name of a member of `castplan.core.precisions.Inputs`."""
        return self.attributes.get_string("inputs")

    @property
    def bits(self) -> int:
        return self.attributes.get_int("bits")

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The outputs, the inputs, and the groups in each row."""
        outputs, stored = array_of(self.stored).shape[:2]
        return outputs, stored * 8 // self.bits, array_of(self.scales).shape[1]


def has_integers(model: ir.Model) -> bool:
    return any(node.domain == DOMAIN for node in model.graph)


def array_of(value: ir.Value) -> numpy.ndarray:
    assert value.const_value is not None
    return value.const_value.numpy()


class Spelling(NodeWriter):
    """Spells the layers with standard ops alone. A runtime decodes the weights as it loads the file."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__()
        # A model from scikit-learn may have no op of the standard domain.
        self.model, self.graph, self.opset = model, model.graph, model.opset_imports.get("", 0)
        self._made: dict[Hashable, Any] = {}

    def spell_out(self) -> None:
        """Replaces each integer layer's node in the model, and drops the weights that nothing reads any more."""
        spellings = {"Linear": self.linear, "Convolution": self.convolution, "Lookup": self.lookup}
        for node in [node for node in self.graph if node.domain == DOMAIN]:
            operands: Any = (*(*node.inputs, None)[:4], node.attributes)
            self.replace(node, partial(spellings[node.op_type], layer := Layer(*operands)))
            for domain in {made.domain for made in self.nodes}:
                self.model.opset_imports.setdefault(domain, 1)
            for value in layer[1:3]:
                if not value.uses() and value.is_initializer():
                    del self.graph.initializers[str(value.name)]
        self.model.opset_imports.pop(DOMAIN, None)

    def linear(self, layer: Layer) -> ir.Value:
        product = self.op("MatMul", self.rounded(layer), self.op("Transpose", self.matrix(layer), perm=[1, 0]))
        return self.plus(product, layer.bias)

    def convolution(self, layer: Layer) -> ir.Value:
        scales = self.reshaped(layer.scales, (-1, 1, 1, 1))
        filters = self.op("Mul", self.op("Cast", layer.stored, to=FLOAT), scales)
        geometry = {name: layer.attributes[name].value for name in ("pads", "strides", "dilations", "group")}
        result = self.op("Conv", self.rounded(layer), filters, **geometry)
        return self.plus(result, layer.bias and self.op("Reshape", layer.bias, self.whole(1, -1, 1, 1)))

    def lookup(self, layer: Layer) -> ir.Value:
        """Only the rows that are looked up are decoded."""
        table = self.signed(layer) if self.keeps_signs(layer) else self.unsigned(layer)
        rows, scales = (self.op("Gather", part, layer.x, dtype=part.dtype) for part in (table, self.scales(layer)))
        rows = self.op("Mul", self.numbers(rows, layer), self.cast(scales))
        return rows if layer.sizes[2] == 1 and self.keeps_signs(layer) else self.with_channels(rows, layer)

    def rounded(self, layer: Layer) -> ir.Value:
        """The input as the scheme rounds it, but still as floats."""

        def by_peaks() -> ir.Value:
            x = layer.x if layer.inputs == "BY_TOKEN" else self.op("Reshape", layer.x, self.whole(-1, 32))
            steps = self.steps(x)
            rounded = self.op("Mul", self.op("Round", self.op("Div", x, steps)), steps)
            return self.op("Reshape", rounded, self.op("Shape", layer.x, dtype=ir.DataType.INT64))

        if layer.inputs == "FIXED":
            return self.op("Clip", self.op("Round", layer.x), self.number(0), self.number(255))
        return layer.x if layer.inputs == "FP32" else self.once((layer.x, layer.inputs), by_peaks)

    def steps(self, x: ir.Value) -> ir.Value:
        """For each row, what brings its peak to 127."""

        def steps() -> ir.Value:
            peaks = self.op("Max", self.peaks(x), self.number(_SMALLEST_PEAK))
            return self.op("Div", peaks, self.number(127))

        return self.once((x, "steps"), steps)

    def peaks(self, x: ir.Value) -> ir.Value:
        return self.along("ReduceMax", self.op("Abs", x), [-1])

    def matrix(self, layer: Layer) -> ir.Value:
        """The decoded weight, as (outputs, inputs)."""
        is_signed, (outputs, inputs, groups) = self.keeps_signs(layer), layer.sizes
        numbers = self.numbers(self.signed(layer) if is_signed else self.unsigned(layer), layer)
        matrix = self.op("Mul", numbers, self.cast(self.scales(layer)))
        return matrix if groups == 1 and is_signed else self.op("Reshape", matrix, self.whole(outputs, inputs))

    def keeps_signs(self, layer: Layer) -> bool:
        """Only the newest runtimes can cast ONNX's own int4, so such weights stay pairs in bytes."""
        return layer.bits == 8

    def signed(self, layer: Layer) -> ir.Value:
        """The weight as int8 or int4, with an axis for the groups if there are several."""
        outputs, inputs, groups = layer.sizes
        shape = (outputs, inputs) if groups == 1 else (outputs, groups, inputs // groups)
        if layer.bits == 8:
            return self.reshaped(layer.stored, shape)

        def with_signs() -> ir.TensorProtocol:
            return ir.PackedTensor((array_of(layer.stored) ^ 0x88).ravel(), ir.DataType.INT4, shape=shape)

        return self.weight(f"{layer.stored.name}/signed", with_signs)

    def unsigned(self, layer: Layer) -> ir.Value:
        """The weight as (outputs, groups, bytes), with half of the range added to each number."""
        outputs, _, groups = layer.sizes

        def without_signs() -> ir.TensorProtocol:
            stored = array_of(layer.stored).reshape(outputs, groups, -1)
            return ir.Tensor(stored if layer.bits == 4 else stored.view(numpy.uint8) ^ 0x80)

        return self.weight(f"{layer.stored.name}/unsigned", without_signs)

    def scales(self, layer: Layer) -> ir.Value:
        """The scales, in the shape that fits `signed` or `unsigned`."""
        outputs, _, groups = layer.sizes
        is_flat = groups == 1 and self.keeps_signs(layer)
        return layer.scales if is_flat else self.reshaped(layer.scales, (outputs, groups, 1))

    def numbers(self, stored: ir.Value, layer: Layer) -> ir.Value:
        """The whole numbers in `stored`, as floats with their signs."""
        numbers = self.op("Cast", stored, to=FLOAT)
        if stored.dtype != ir.DataType.UINT8:
            return numbers
        if layer.bits == 4:
            high = self.op("Floor", self.op("Div", numbers, self.number(16)))
            low = self.op("Sub", numbers, self.op("Mul", high, self.number(16)))
            pairs = self.op("Concat", *(self.along("Unsqueeze", half, [-1]) for half in (low, high)), axis=-1)
            numbers = self.with_last_size(pairs, numbers, layer.sizes[1] // layer.sizes[2])
        return self.op("Sub", numbers, self.number(1 << (layer.bits - 1)))

    def with_channels(self, rows: ir.Value, layer: Layer) -> ir.Value:
        """Rows of a table, in the shape of their indices."""
        shape = self.op("Shape", layer.x, dtype=ir.DataType.INT64)
        return self.op("Reshape", rows, self.op("Concat", shape, self.whole(layer.sizes[1]), axis=0, dtype=shape.dtype))

    def with_last_size(self, value: ir.Value, like: ir.Value, size: int) -> ir.Value:
        """`value`, reshaped to the sizes of `like` except for the last."""
        shape = self.op("Shape", like, dtype=ir.DataType.INT64)
        leading = self.op("Slice", shape, self.whole(0), self.whole(-1), dtype=shape.dtype)
        return self.op("Reshape", value, self.op("Concat", leading, self.whole(size), axis=0, dtype=shape.dtype))

    def along(self, op_type: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        if self.opset >= _AXES_AS_INPUT[op_type]:
            return self.op(op_type, x, self.whole(*axes))
        return self.op(op_type, x, axes=axes)

    def reshaped(self, weight: ir.Value, shape: Sequence[int]) -> ir.Value:
        array = array_of(weight).reshape(shape)
        if array.shape == array_of(weight).shape:
            return weight
        return self.weight(f"{weight.name}/{array.ndim}d", lambda: ir.Tensor(array))

    def weight(self, name: str, make: Callable[[], ir.TensorProtocol]) -> ir.Value:
        if name not in self.graph.initializers:
            tensor = make()
            shape = ir.Shape(tensor.shape.numpy())
            self.graph.register_initializer(
                ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)
            )
        return self.graph.initializers[name]

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Layers that read one input round it once."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]
