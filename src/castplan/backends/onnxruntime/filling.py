"""Writes a plan's layers and weights into the ONNX model that was exported from its outline."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import fx

from castplan.backends.onnxruntime.outline import MARKER, TRANSPOSES, Outline
from castplan.fx import nodes
from castplan.fx.names import spellable
from castplan.onnxlib.integers import DOMAIN
from castplan.onnxlib.nodes import NodeWriter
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


class _Filler(NodeWriter):
    def __init__(self, graph: ir.Graph, outline: Outline) -> None:
        super().__init__()
        self._graph, self._outline = graph, outline
        self._made: dict[Hashable, ir.Value] = {}  # Layers that read one input shape it once.
        kept = {node: graph.initializers.pop(name) for name, node in outline.kept.items() if name in graph.initializers}
        self._weights = {node: self._registered(node, value) for node, value in kept.items()}

    def fill(self, marker: ir.Node) -> None:
        cut = self._outline.cuts[marker.attributes["number"].as_int()]
        self._marker = marker
        self._given: Any = dict(zip(cut.inputs, marker.inputs, strict=True))
        self.replace(marker, partial(self._value, cut.end))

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
            return self.op("Lookup", *map(self._value, args[:3]), domain=DOMAIN, **attributes_of(args[3]))
        if target is integer_linear:
            attributes = attributes_of(args[4]) | {"kernel": args[5]}
            return self.op("Linear", *map(self._value, args[:4]), domain=DOMAIN, **attributes)
        if target is integer_convolution:
            return self.op("Convolution", *map(self._value, args[:4]), domain=DOMAIN, **attributes_of(*args[4:]))
        if layer := layer_of(nodes.name_of(node), args, {}):
            return self._float_layer(layer, is_linear=target is aten.linear.default)
        x = self._value(args[0])
        if target in _SAME_OPERANDS:
            return self.op(_SAME_OPERANDS[target], x, self._value(args[1]), dtype=x.dtype)
        if target in TRANSPOSES:
            return self.op("Transpose", x, perm=[1, 0], dtype=x.dtype)
        if target is aten.to.dtype:
            return self.op("Cast", x, to=ir.tensor(torch.empty(0, dtype=args[1])).dtype)
        if target is aten.addcmul.default:
            return self.op("Add", self.op("Mul", *map(self._value, args[1:])), x)
        if target is aten.constant_pad_nd.default:
            columns, _, rows, _ = args[1]
            return self.op("Pad", x, self.whole(*[0, 0, rows, columns] * 2))
        if target is aten.reshape_as.default:
            shape = self.op("Shape", self._value(args[1]), dtype=ir.DataType.INT64)
            return self.op("Reshape", x, shape, allowzero=1)
        assert target is aten.reshape.default, target
        return self.op("Reshape", x, self.whole(*args[1]))

    def _float_layer(self, layer: Layer, is_linear: bool) -> ir.Value:
        x, weight, bias = map(self._value, layer[:3])
        marked, convolution = self._marker.attributes, {}
        if layer.geometry:
            taps = self._outline.cuts[marked["number"].as_int()].shape[2:]
            convolution = {"kernel_shape": taps, **convolution_attributes(layer.geometry)}
        elif marked["rank"].as_int() == 2 and (is_linear or bias is not None):
            return self.op("Gemm", x, weight, bias, transB=int(is_linear), dtype=weight.dtype)
        return self.float_layer(x, weight, bias, convolution, is_linear)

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
