"""Runs an ONNX file twice, because ONNX Runtime on x86 computes float16 graphs in FP32 and so hides overflow."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import onnx_ir as ir
import onnxruntime
import torch

from castplan.api.checking.matching import Declared, Named, match_inputs
from castplan.base.errors import CastplanError, summary
from castplan.formats.onnx import IN_RUNTIME, STRICTLY
from castplan.formats.onnx.strict import StrictEvaluator, as_array, as_tensor

Feeds = Sequence[Mapping[str, numpy.ndarray]]


def run_onnx(path: Path, batches: Sequence[Named], notes: set[str]) -> tuple[dict[str, list[Named]], str | None]:
    """Each batch's outputs by how the file was run, and the first node that overflows."""
    try:
        evaluator = StrictEvaluator(path)
    except Exception as error:  # protobuf's and onnx's errors share no base class
        raise CastplanError(f"Cannot load {path} as ONNX ({summary(error)}). It may be truncated.") from error
    graph = evaluator.model.graph
    declared = [Declared(str(each.name), _dtype_of(each)) for each in graph.inputs if not each.is_initializer()]
    matched = (zip(declared, match_inputs(declared, given, notes), strict=True) for given in batches)
    feeds = [{each.name: as_array(x) for each, x in pairs if x is not None} for pairs in matched]

    runs = {}
    try:
        runs[IN_RUNTIME] = _in_runtime(path, feeds)
    except Exception as error:
        if not _has_bfloat16(graph):
            raise CastplanError(
                f"ONNX Runtime cannot run {path} on these samples ({' '.join(str(error).split()).rstrip('.')}). Check "
                "that it was made from this model and for these sizes, and that any .data file is beside it."
            ) from error
        notes.add("ONNX Runtime's CPU provider cannot run this bfloat16 file, so only strict rounding checked it.")
    runs[STRICTLY] = [evaluator.run(feed) for feed in feeds]
    names = [str(value.name) for value in graph.outputs]
    return {how: [_named(names, run) for run in each] for how, each in runs.items()}, evaluator.first_overflow


def _in_runtime(path: Path, feeds: Feeds) -> list[list[Any]]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path.resolve(), options, providers=["CPUExecutionProvider"])
    return [session.run(None, feed) for feed in feeds]


def _dtype_of(value: ir.Value) -> torch.dtype:
    if not isinstance(value.type, ir.TensorType) or value.dtype is None or value.dtype is ir.DataType.STRING:
        raise CastplanError(f"The file's input {value.name} is not a tensor of numbers, so no sample can fill it.")
    return getattr(torch, value.dtype.numpy().name)


def _has_bfloat16(graph: ir.Graph) -> bool:
    casts = (node.attributes["to"].as_int() for node in graph.all_nodes() if node.op_type == "Cast")
    return ir.DataType.BFLOAT16 in (*casts, *(each.dtype for each in (*graph.inputs, *graph.initializers.values())))


def _named(names: Sequence[str], outputs: Sequence[Any]) -> Named:
    named = []
    for name, output in zip(names, outputs, strict=True):
        items = {f"{name}[{n}]": item for n, item in enumerate(output)} if isinstance(output, list) else {name: output}
        named += [(key, as_tensor(array)) for key, array in items.items()]
    return named
