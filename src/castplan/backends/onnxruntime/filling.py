"""Writes a plan's layers and weights into the ONNX model that was exported from its outline."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy
import onnx_ir as ir
import torch
from torch import fx

from castplan.backends.onnxruntime.outline import MARKER, TRANSPOSES, Outline
from castplan.fx import nodes
from castplan.fx.names import spellable
from castplan.onnxlib.integers import DOMAIN
from castplan.ops.layers import Layer, layer_of
from castplan.weights.layers import (
    attributes_of,
    convolution_attributes,
    integer_convolution,
    integer_linear,
    integer_lookup,
)

aten = torch.ops.aten

_SAME_OPERANDS: dict[Any, str] = {aten.mul.Tensor: "Mul", aten.add.Tensor: "Add", aten.embedding.default: "Gather"}


def without_weights(model: ir.Model, outline: Outline) -> ir.Model:
    """Drops the float weights of the outline that `model` was exported from, since each plan brings its own."""
    for name, node in outline.kept.items():
        if name in model.graph.initializers and outline.weights[node].tensor.is_floating_point():
            model.graph.initializers[name].const_value = None
    return model


def filled(exported: ir.Model, outline: Outline) -> ir.Model:
    model = exported.clone()
    filler = _Filler(model.graph, outline)
    for marker in [node for node in model.graph if (node.domain, node.op_type) == (DOMAIN, MARKER)]:
        filler.fill(marker)
    return model


class _Filler:
    def __init__(self, graph: ir.Graph, outline: Outline) -> None:
        self._graph, self._outline = graph, outline
        self._made: dict[Hashable, ir.Value] = {}  # Layers that read one input shape it once.
        kept = {node: graph.initializers.pop(name) for name, node in outline.kept.items() if name in graph.initializers}
        self._weights = {node: self._registered(node, value) for node, value in kept.items()}

    def fill(self, marker: ir.Node) -> None:
        cut = self._outline.cuts[marker.attributes["number"].as_int()]
        self._marker, self._nodes = marker, list[ir.Node]()
        self._given: Any = dict(zip(cut.inputs, marker.inputs, strict=True))
        result = self._value(cut.end)
        ir.convenience.replace_nodes_and_values(self._graph, marker, [marker], self._nodes, marker.outputs, [result])

    def _value(self, node: Any) -> Any:
        if node is None or node in self._given:
            return self._given.get(node)
        if node in self._outline.weights:
            if node not in self._weights:
                self._weights[node] = self._registered(node, ir.Value())
            return self._weights[node]
        key = node, self._marker.inputs[0]
        if key not in self._made:
            self._made[key] = self._translated(node)
        return self._made[key]

    def _translated(self, node: fx.Node) -> ir.Value:
        target, args = node.target, list[Any](node.args)
        if target is integer_lookup:
            return self._op("Lookup", *map(self._value, args[:3]), domain=DOMAIN, **attributes_of(args[3]))
        if target is integer_linear:
            attributes = attributes_of(args[4]) | {"kernel": args[5]}
            return self._op("Linear", *map(self._value, args[:4]), domain=DOMAIN, **attributes)
        if target is integer_convolution:
            return self._op("Convolution", *map(self._value, args[:4]), domain=DOMAIN, **attributes_of(*args[4:]))
        if layer := layer_of(nodes.name_of(node), args, {}):
            return self._float_layer(layer, is_linear=target is aten.linear.default)
        x = self._value(args[0])
        if target in _SAME_OPERANDS:
            return self._op(_SAME_OPERANDS[target], x, self._value(args[1]), dtype=x.dtype)
        if target in TRANSPOSES:
            return self._op("Transpose", x, perm=[1, 0], dtype=x.dtype)
        if target is aten.to.dtype:
            dtype = ir.tensor(torch.empty(0, dtype=args[1])).dtype
            return self._op("Cast", x, to=dtype, dtype=dtype)
        if target is aten.addcmul.default:
            return self._op("Add", self._op("Mul", *map(self._value, args[1:])), x)
        if target is aten.constant_pad_nd.default:
            columns, _, rows, _ = args[1]
            return self._op("Pad", x, self._whole([0, 0, rows, columns] * 2))
        if target is aten.reshape_as.default:
            shape = self._op("Shape", self._value(args[1]), dtype=ir.DataType.INT64)
            return self._op("Reshape", x, shape, allowzero=1)
        assert target is aten.reshape.default, target
        return self._op("Reshape", x, self._whole(args[1]))

    def _float_layer(self, layer: Layer, is_linear: bool) -> ir.Value:
        """As torch's exporter writes it, which is what the runtimes look for."""
        x, weight, bias = map(self._value, layer[:3])
        op = partial(self._op, dtype=weight.dtype)
        if layer.geometry:
            taps = self._outline.cuts[self._marker.attributes["number"].as_int()].shape[2:]
            return op("Conv", x, weight, bias, kernel_shape=taps, **convolution_attributes(layer.geometry))
        if self._marker.attributes["rank"].as_int() == 2 and (is_linear or bias is not None):
            return op("Gemm", x, weight, bias, transB=int(is_linear))
        product = op("MatMul", x, op("Transpose", weight, perm=[1, 0]) if is_linear else weight)
        return product if bias is None else op("Add", product, bias)

    def _op(
        self, op_type: str, *inputs: ir.Value | None, dtype: Any = None, domain: str = "", **attributes: Any
    ) -> Any:
        name = f"{self._marker.outputs[0].name}/{op_type}_{len(self._nodes)}"
        self._nodes.append(node := ir.node(op_type, list(filter(None, inputs)), attributes, domain=domain, name=name))
        node.outputs[0].name, node.outputs[0].type = name, ir.TensorType(dtype or ir.DataType.FLOAT)
        return node.outputs[0]

    def _whole(self, numbers: list[int]) -> ir.Value:
        return self._op("Constant", value=ir.tensor(numpy.array(numbers, numpy.int64)), dtype=ir.DataType.INT64)

    def _registered(self, node: fx.Node, value: ir.Value) -> ir.Value:
        weight = self._outline.weights[node]
        name = spellable(weight.names[:1]).get(weight.names[0], weight.names[0])  # XML cannot hold every character.
        while name in self._graph.initializers:
            name += "_"
        if value.const_value is None:
            value.const_value = tensor = ir.tensor(weight.tensor, name=name)
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(weight.tensor.shape)
        value.name = name
        self._graph.register_initializer(value)
        return value
