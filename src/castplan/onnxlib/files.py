"""Reads and writes ONNX files."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath

import onnx
import onnx_ir as ir

from ..base.errors import CastplanError, summary
from .spellings import respell

_LARGEST_SINGLE_FILE = (2 << 30) - (64 << 20)  # protobuf's limit, less room for the graph


def read_model(path: Path) -> ir.Model:
    """The model's external data is checked, but not yet read."""
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        respell(proto, path)
        model = ir.serde.deserialize_model(proto)
    except CastplanError:
        raise
    except Exception as error:  # The errors of protobuf and onnx share no base class.
        raise CastplanError(
            f"Cannot load {path.name} as ONNX ({summary(error)}). It may be truncated. Copy or export it again."
        ) from error
    if not model.graph.outputs or not model.opset_imports:
        raise CastplanError(f"Cannot load {path.name} as ONNX: it has no outputs or no opset. It may be truncated.")
    for tensor in _external_tensors(model):
        tensor.base_dir = path.parent
        _check_external(path, tensor)
    return model


def data_files(model: ir.Model, path: Path) -> set[Path]:
    return {path.parent / tensor.location for tensor in _external_tensors(model)}


def write_model(model: ir.Model, path: Path) -> list[Path]:
    """Gives the file of weights that went beside it, if one was needed."""
    weights = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    is_large = sum(weight.nbytes for weight in weights if weight is not None) > _LARGEST_SINGLE_FILE
    companions = [path.with_name(f"{path.name}.data")] if is_large else []
    ir.save(model, path, format="protobuf", external_data=companions[0].name if companions else None)
    return companions


def _external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    nodes = [
        *model.graph.all_nodes(),
        *(node for function in model.functions.values() for node in function.all_nodes()),
    ]
    held = (
        attribute.value
        for node in nodes
        for attribute in node.attributes.values()
        if attribute.type is ir.AttributeType.TENSOR
    )
    weights = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return (tensor for tensor in (*weights, *held) if isinstance(tensor, ir.ExternalTensor))


def _check_external(path: Path, tensor: ir.ExternalTensor) -> None:
    location = os.fspath(tensor.location)
    data = path.parent / location
    spellings = PurePosixPath(location), PureWindowsPath(location)
    # A hub's cache links a model and its data to one other folder.
    homes = path.parent.resolve(), path.resolve().parent
    leads_out = any(spelling.anchor or ".." in spelling.parts for spelling in spellings)
    if leads_out or not any(map(data.resolve().is_relative_to, homes)):
        raise CastplanError(
            f'{path} keeps {tensor.name} in "{location}", which is outside its folder, so it is not read. Put the data '
            "beside the model, under a plain name."
        )
    if not data.is_file():
        raise CastplanError(f"{path} keeps {tensor.name} in {data}, which is missing. Copy it with the model.")
    if data.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise CastplanError(f"{path} keeps {tensor.name} in {data}, which is too short for it. It may be truncated.")
