"""Rewrites the rarer ways in which an ONNX file may say a thing, which onnx-ir drops or refuses, as the usual ones."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy
import onnx
from onnx import numpy_helper

from ..base.errors import CastplanError

_STANDARD_DOMAIN = "ai.onnx"  # Its usual name is the empty one.
_LARGEST_DENSE = (2 << 30) - 1  # In bytes. protobuf holds no larger tensor.


def respell(model: onnx.ModelProto, path: Path) -> None:
    """Afterwards the standard domain has the empty name, and no tensor is sparse. `path` is the model's file."""
    owners: list[onnx.ModelProto | onnx.FunctionProto] = [model, *model.functions]
    for owner in owners:
        for opset in owner.opset_import:
            opset.domain = "" if opset.domain == _STANDARD_DOMAIN else opset.domain
    _make_graph_dense(model.graph, path)
    for function in model.functions:
        _make_nodes_dense(function.node, path)


def _make_graph_dense(graph: onnx.GraphProto, path: Path) -> None:
    graph.initializer.extend(_dense(sparse, path) for sparse in graph.sparse_initializer)
    graph.ClearField("sparse_initializer")
    _make_nodes_dense(graph.node, path)


def _make_nodes_dense(nodes: Iterable[onnx.NodeProto], path: Path) -> None:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _make_graph_dense(attribute.g, path)
            elif node.op_type == "Constant" and attribute.HasField("sparse_tensor"):
                attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor, path)))


def _dense(sparse: onnx.SparseTensorProto, path: Path) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    values, places = (numpy_helper.to_array(part, str(path.parent)) for part in (sparse.values, sparse.indices))
    if math.prod(shape) * values.itemsize > _LARGEST_DENSE:
        raise CastplanError(
            f"{path} has the sparse weight {name}, which fills more than 2 GB when it is written out. Store it dense, "
            "as external data."
        )
    dense = numpy.full(shape, "" if values.dtype == object else 0, values.dtype)
    try:
        # Each place is a position in the flattened tensor, or a row with one index for each axis.
        coordinates = tuple(places.T) if places.ndim == 2 else numpy.unravel_index(places, shape)
        dense.reshape(-1)[numpy.ravel_multi_index(coordinates, shape)] = values
    except (ValueError, TypeError) as error:
        raise CastplanError(
            f"{path} has the sparse weight {name}, whose indices do not fit its values or its shape {shape}. Export "
            "the model again."
        ) from error
    return numpy_helper.from_array(dense, name)
