"""Places a plan's edits in a copy of an ONNX model, as ordinary casts."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy
import onnx_ir as ir
import torch

from castplan.capture.onnx import kinds
from castplan.capture.onnx.describe import OP, VALUE, VIEW, is_number
from castplan.capture.onnx.integers import IntegerNodes
from castplan.core.edits import Edits, Read, reads_for
from castplan.core.graph import Graph
from castplan.core.precisions import FP32, LOW_FORMATS
from castplan.core.rules import Kind
from castplan.inputs.arrays import as_array
from castplan.onnxlib.integers import DOMAIN
from castplan.onnxlib.nodes import subgraphs_of
from castplan.onnxlib.transposes import part_transposes_from_matmuls

_TYPES = {FP32: ir.DataType.FLOAT, "float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16}

Stored = dict[Hashable, ir.TensorProtocol]  # Low weights, which the next plan will mostly want again.


class Rewriter:
    def __init__(
        self, model: ir.Model, graph: Graph, edits: Edits, known: Mapping[Hashable, ir.TensorProtocol]
    ) -> None:
        self.model, self._graph, self._edits, self._known = model.clone(), graph, edits, known
        self.stored: Stored = {}
        self._integers = IntegerNodes(self.model.graph, self._name)
        self._made: dict[Hashable, ir.Value] = {}
        values = (value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values()))
        results = (value for node in model.graph.all_nodes() for value in node.outputs)
        self._taken = {value.name for value in (*values, *results)} | {node.name for node in model.graph.all_nodes()}

    def rewrite(self) -> ir.Model:
        for value in self.model.graph.inputs:
            if VALUE in value.meta and value.const_value is None:
                value.type = ir.TensorType(_TYPES[self._edits.homes[value.meta[VALUE]]])
        self._block(self.model.graph, self._edits.plan.policy.io == "keep")
        part_transposes_from_matmuls(self.model.graph)
        for graph in self.model.graphs():
            unread = [name for name, value in graph.initializers.items() if not (value.uses() or _is_io(value))]
            for name in unread:
                del graph.initializers[name]
        return self.model

    def _block(self, graph: ir.Graph, gives_fp32: bool) -> None:
        for value in graph.initializers.values():
            if VALUE in value.meta and not _is_io(value):
                self._store(value)
        for node in list(graph):
            for inner in subgraphs_of(node):
                self._block(inner, True)
            if VIEW in node.meta:
                self._view(node)
            elif OP in node.meta:
                self._op(node)
        for position, value in enumerate(graph.outputs):
            if gives_fp32 and VALUE in value.meta and value.dtype != ir.DataType.FLOAT:
                graph.outputs[position] = self._as_output(graph, value)

    def _store(self, value: ir.Value) -> None:
        root = value.meta[VALUE]
        read = self._edits.scaled_weights.get(root) or Read(self._edits.homes[root])
        if read != Read(FP32):
            assert value.const_value is not None
            known = self._known.get((root, read))
            value.const_value = self.stored[root, read] = _rounded(value.const_value, read) if known is None else known
            value.type = ir.TensorType(_TYPES[read.dtype])

    def _view(self, node: ir.Node) -> None:
        assert node.inputs[0] is not None
        if node.op_type == "Cast":  # It was from FP32 to FP32.
            node.op_type = "Identity"
            node.attributes.clear()
        for value in node.outputs:
            value.type = node.inputs[0].type and ir.TensorType(node.inputs[0].dtype)  # type: ignore[arg-type]

    def _op(self, node: ir.Node) -> None:
        decision, kind = self._edits.plan.ops[node.meta[OP]], self._graph.ops[node.meta[OP]].kind
        if decision.scheme:
            self.model.opset_imports[DOMAIN] = 1
            encoded = self._edits.encoded[node.meta[OP]]
            return self._integers.replace(node, decision, encoded, lambda value: self._read(value, Read(FP32), node))
        signature = kinds.signature_of(node, self.model.opset_imports[node.domain])
        present = [
            (n, value) for n, value in enumerate(node.inputs) if value and (VALUE in value.meta or is_number(value))
        ]
        reads = reads_for(tuple(signature.roles[n] for n, _ in present), decision.precision, decision.scales)
        for (position, value), read in zip(present, reads, strict=True):
            node.replace_input_with(position, self._read(value, read, node))
        for value, in_dtype in zip(node.outputs, signature.outputs_in_dtype, strict=True):
            if VALUE in value.meta and in_dtype and kind is not Kind.BOUNDARY:
                value.type = ir.TensorType(_TYPES[decision.dtype])
        if decision.rescaled:
            self._scale_back(node, 1 / math.prod(decision.scales))

    def _read(self, value: ir.Value, read: Read, reader: ir.Node) -> ir.Value:
        root = self._graph.values[value.meta[VALUE]].root if VALUE in value.meta else None
        if (value.dtype == _TYPES[read.dtype] and read.scale == 1) or (root, read) in self.stored:
            return value
        key = value, read, reader.graph
        if key not in self._made and root is None:
            assert value.const_value is not None
            self._made[key] = self._constant(_rounded(value.const_value, read), f"{value.name}/{read.dtype}", reader)
        elif key not in self._made:
            result = value if read.scale == 1 and not read.saturates else self._read(value, Read(FP32), reader)
            if read.scale != 1:
                result = self._before(reader, "Mul", result, self._number(read.scale, reader))
            if read.saturates:
                # A huge negative stays finite. So does -inf, since the op masks a whole row the same way.
                result = self._before(reader, "Max", result, self._number(-LOW_FORMATS[read.dtype].largest / 2, reader))
            self._made[key] = self._before(reader, "Cast", result, to=_TYPES[read.dtype])
        return self._made[key]

    def _scale_back(self, node: ir.Node, factor: float) -> None:
        """The result keeps its name and its readers, and the low one gets a new name."""
        assert node.graph is not None
        (low,), name = node.outputs, node.outputs[0].name
        uses, low.name = list(low.uses()), self._name(f"{name}/scaled")
        wide = self._node("Cast", low, to=ir.DataType.FLOAT)
        result = self._node("Mul", wide.outputs[0], self._number(factor, node))
        node.append([wide, result])
        whole = result.outputs[0]
        whole.name, whole.meta[VALUE] = name, low.meta.pop(VALUE)
        for reader, position in uses:
            reader.replace_input_with(position, whole)
        for position, value in enumerate(node.graph.outputs):
            node.graph.outputs[position] = whole if value is low else value

    def _as_output(self, graph: ir.Graph, value: ir.Value) -> ir.Value:
        cast = self._node("Cast", value, to=ir.DataType.FLOAT)
        graph.append(cast)
        if value.graph is graph and value.producer() is not None:  # The output's name is the one that users know.
            name, value.name = value.name, self._name(f"{value.name}/low")
            cast.outputs[0].name, cast.outputs[0].doc_string = name, value.doc_string
        return cast.outputs[0]

    def _number(self, number: float, reader: ir.Node) -> ir.Value:
        return self._constant(ir.tensor(numpy.float32(number).reshape(())), "factor", reader)

    def _constant(self, tensor: ir.TensorProtocol, stem: str, reader: ir.Node) -> ir.Value:
        assert reader.graph is not None
        value = ir.Value(
            name=self._name(stem),
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
            const_value=tensor,
        )
        reader.graph.register_initializer(value)
        return value

    def _before(self, reader: ir.Node, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        reader.prepend(node := self._node(op_type, *inputs, **attributes))
        return node.outputs[0]

    def _node(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Node:
        name = self._name(f"{inputs[0].name}/{op_type}")
        node = ir.node(op_type, inputs, attributes, name=name)
        (result,) = node.outputs
        dtype: Any = attributes.get("to", inputs[0].dtype)
        result.name, result.type, result.shape = name, ir.TensorType(dtype), inputs[0].shape
        return node

    def _name(self, stem: str) -> str:
        name, number = stem, 1
        while name in self._taken:
            name, number = f"{stem}_{number}", number + 1
        self._taken.add(name)
        return name


def _is_io(value: ir.Value) -> bool:
    return value.is_graph_input() or value.is_graph_output()


def _rounded(tensor: ir.TensorProtocol, read: Read) -> ir.TensorProtocol:
    weight = torch.tensor(tensor.numpy())  # torch rounds many times faster than NumPy.
    weight = weight.clamp_(min=-LOW_FORMATS[read.dtype].largest / 2) if read.saturates else weight.mul_(read.scale)
    return ir.Tensor(as_array(weight.to(getattr(torch, read.dtype))), _TYPES[read.dtype])
