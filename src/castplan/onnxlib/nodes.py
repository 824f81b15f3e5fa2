"""Reads an ONNX node's subgraphs, and writes the nodes that take its place."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy
import onnx_ir as ir

FLOAT = ir.DataType.FLOAT


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    return [attribute.as_graph() for attribute in node.attributes.values() if attribute.type is ir.AttributeType.GRAPH]


def in_fp32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(numpy.float32), name=tensor.name)


class NodeWriter:
    """Writes nodes whose results have names and types, since no inference follows. The default type is FP32."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []
        self._stem = ""

    def replace(self, node: ir.Node, write: Callable[[], ir.Value]) -> None:
        self.nodes, self._stem = [], str(node.outputs[0].name)
        assert node.graph is not None
        result = write()
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], self.nodes, node.outputs, [result])

    def op(
        self, op_type: str, *inputs: ir.Value | None, dtype: Any = None, domain: str = "", **attributes: Any
    ) -> ir.Value:
        name, given = f"{self._stem}/{op_type}{len(self.nodes)}", list(inputs)
        while given and given[-1] is None:
            given.pop()
        self.nodes.append(node := ir.node(op_type, given, attributes, domain=domain, name=name))
        node.outputs[0].name, node.outputs[0].type = name, ir.TensorType(dtype or attributes.get("to", FLOAT))
        return node.outputs[0]

    def number(self, number: float, dtype: ir.DataType = FLOAT) -> ir.Value:
        return self.op("Constant", value=ir.tensor(numpy.array(number, dtype.numpy())), dtype=dtype)

    def whole(self, *numbers: int) -> ir.Value:
        return self.op("Constant", value=ir.tensor(numpy.array(numbers, numpy.int64)), dtype=ir.DataType.INT64)

    def cast(self, value: ir.Value, dtype: ir.DataType = FLOAT) -> ir.Value:
        return value if value.dtype == dtype else self.op("Cast", value, to=dtype)

    def plus(self, value: ir.Value, addend: ir.Value | None) -> ir.Value:
        return value if addend is None else self.op("Add", value, addend, dtype=value.dtype)

    def float_layer(
        self, x: ir.Value, weight: ir.Value, bias: ir.Value | None, convolution: Mapping[str, Any], is_linear: bool
    ) -> ir.Value:
        """As torch's exporter writes it, since the runtimes look for that. `convolution` has that op's attributes."""
        op = partial(self.op, dtype=weight.dtype)
        if convolution:
            return op("Conv", x, weight, bias, **convolution)
        return self.plus(op("MatMul", x, op("Transpose", weight, perm=[1, 0]) if is_linear else weight), bias)
