"""The nodes of an ONNX model that can have integer weights, and the nodes that take their place."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import onnx_ir as ir
import torch

from castplan.core.plan import Decision
from castplan.core.precisions import ROTATION
from castplan.onnxlib.integers import DOMAIN
from castplan.onnxlib.nodes import FLOAT
from castplan.ops.layers import Geometry, Layer
from castplan.weights.encoder import Encoded, part_names
from castplan.weights.layers import attributes_of


def is_layer(node: ir.Node) -> bool:
    """Whether it is a plain product with one constant matrix, a 2-D convolution, or a lookup of rows."""
    if node.domain or node.op_type not in ("MatMul", "Gemm", "Conv", "Gather"):
        return False
    weight, options = _weight_of(node), node.attributes
    if not _is_constant(weight, rank=4 if node.op_type == "Conv" else 2):
        return False
    if node.op_type == "Gather":
        return options.get_int("axis", 0) == 0
    if not all(bias is None or _is_constant(bias, rank=1) for bias in node.inputs[2:]):
        return False
    if node.op_type == "Conv":
        pads = list(options.get_ints("pads", [0] * 4))
        return options.get_string("auto_pad", "NOTSET") == "NOTSET" and pads[:2] == pads[2:]
    return not options.get_int("transA") and options.get_float("alpha", 1.0) == options.get_float("beta", 1.0) == 1


def layer_at(node: ir.Node, inputs: Sequence[torch.Tensor]) -> Layer:
    if node.op_type == "Gather":
        return Layer(inputs[1], inputs[0], None, False, ())
    is_transposed = node.op_type != "Conv" and not node.attributes.get_int("transB")
    return Layer(inputs[0], inputs[1], None, is_transposed, _geometry_of(node))


class IntegerNodes:
    def __init__(self, graph: ir.Graph, new_name: Callable[[str], str]) -> None:
        self._graph, self._new_name = graph, new_name
        self._weights: dict[int, ir.Value] = {}
        self._shaped: dict[Any, ir.Value] = {}

    def replace(
        self, node: ir.Node, decision: Decision, encoded: Encoded, read: Callable[[ir.Value], ir.Value]
    ) -> None:
        """`read` gives one of the node's operands in FP32."""
        operands: Any = node.inputs
        names = part_names(str(_weight_of(node).name), decision.scheme)
        stored, scales, gain, shift, rotation, offset, _ = (
            self._weight(*part) for part in zip(names, encoded, strict=True)
        )
        geometry, self._node = _geometry_of(node), node
        if node.op_type == "Gather":
            result = self._op("Lookup", operands[1], stored, scales, domain=DOMAIN, **attributes_of(decision.scheme))
            result = self._rotated(result, rotation)
            result = result if gain is None else self._op("Mul", result, gain)
        else:
            x, bias = read(operands[0]), read(operands[2]) if len(operands) > 2 and operands[2] else None
            bias = self._op("Add", bias, offset) if bias and offset else bias or offset
            if geometry:
                x, geometry = self._shaped_image(x, encoded, geometry)
            else:
                x = self._rotated(self._shaped_once(x, gain, shift), rotation)
            attributes = attributes_of(decision.scheme, geometry) | {"kernel": decision.kernel}
            result = self._op(
                "Convolution" if geometry else "Linear", x, stored, scales, bias, domain=DOMAIN, **attributes
            )
        result.meta.update(node.outputs[0].meta)
        ir.convenience.replace_nodes_and_values(self._graph, node, [node], [], node.outputs, [result])

    def _shaped_once(self, x: ir.Value, gain: ir.Value | None, shift: ir.Value | None) -> ir.Value:
        if (x, gain, shift) not in self._shaped:
            shaped = x if gain is None else self._op("Mul", x, gain)
            shaped = self._shaped[x, gain, shift] = shaped if shift is None else self._op("Add", shaped, shift)
            shaped.shape = x.shape
        return self._shaped[x, gain, shift]

    def _rotated(self, x: ir.Value, rotation: ir.Value | None) -> ir.Value:
        if rotation is not None and (x, rotation) not in self._shaped:
            blocks, shape = self._op("Reshape", x, self._constant(numpy.array([-1, ROTATION]))), self._op("Shape", x)
            shape.type = ir.TensorType(ir.DataType.INT64)
            self._shaped[x, rotation] = self._op("Reshape", self._op("MatMul", blocks, rotation), shape)
            self._shaped[x, rotation].shape = x.shape
        return self._shaped.get((x, rotation), x)

    def _shaped_image(self, x: ir.Value, encoded: Encoded, geometry: Geometry) -> tuple[ir.Value, Geometry]:
        """A shift moves the zeros of the padding too, so they must be there before it."""
        padding, *others = geometry
        if encoded.shift is not None and any(padding):
            x, padding = self._op("Pad", x, self._constant(numpy.array([0, 0, *padding] * 2))), (0, 0)
        parts = encoded.gain, encoded.shift
        gain, shift = (None if part is None else self._constant(part.numpy()[:, None, None]) for part in parts)
        return self._shaped_once(x, gain, shift), (padding, *others)

    def _weight(self, name: str, tensor: torch.Tensor | None) -> ir.Value | None:
        if tensor is not None and id(tensor) not in self._weights:
            self._weights[id(tensor)] = self._constant(tensor.numpy(), name)
        return self._weights.get(id(tensor))

    def _constant(self, array: numpy.ndarray, name: str = "shaping") -> ir.Value:
        tensor = ir.tensor(array)
        value = ir.val(self._new_name(name), tensor.dtype, array.shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def _op(self, op_type: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        name = self._new_name(f"{self._node.outputs[0].name}/{op_type}")
        self._node.prepend(node := ir.node(op_type, inputs, attributes, domain=domain, name=name))
        node.outputs[0].name, node.outputs[0].type = name, ir.TensorType(FLOAT)
        return node.outputs[0]


def _weight_of(node: ir.Node) -> Any:
    return node.inputs[0 if node.op_type == "Gather" else 1]


def _is_constant(value: ir.Value | None, rank: int) -> bool:
    tensor = None if value is None or value.is_graph_input() else value.const_value
    return tensor is not None and tensor.dtype == FLOAT and len(tensor.shape) == rank


def _geometry_of(node: ir.Node) -> Geometry:
    if node.op_type != "Conv":
        return ()
    options = node.attributes
    padding = tuple(options.get_ints("pads", [0, 0])[:2])
    stride = tuple(options.get_ints("strides", [1, 1])[:2])
    dilation = tuple(options.get_ints("dilations", [1, 1])[:2])
    return padding, stride, dilation, options.get_int("group", 1)
