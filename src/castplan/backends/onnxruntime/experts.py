"""The matmuls of a mixture of experts in ONNX. Each expert multiplies only the rows that were routed to it."""

from typing import Any

import onnx_ir as ir
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat
from onnxscript.onnx_types import TensorType
from torch.export import ExportedProgram

from castplan.fx import nodes
from castplan.fx.portable import nodes_of
from castplan.ops.aten import real_name


def translations_for_experts(program: ExportedProgram) -> dict[Any, Any]:
    """The operators are taken from the program, because one of them exists only once transformers has defined it."""
    found = (node for node in nodes_of(program.graph_module) if real_name(nodes.name_of(node)) == "aten::_grouped_mm")
    return {node.target: grouped_matmul for node in found}


def grouped_matmul(
    rows: TFloat,
    weights: TFloat,
    offs: TensorType | None = None,
    bias: TensorType | None = None,
    out_dtype: int | None = None,
) -> TFloat:
    """The rows are sorted by expert, and `offs` says where those of each end. The exporter reads this signature."""
    matrices: Any = weights
    if offs is None or bias is not None or out_dtype is not None or (len(rows.shape), len(matrices.shape)) != (2, 3):
        raise NotImplementedError("Only sorted rows times a stack of matrices can be written.")
    ends = op.Cast(offs, to=ir.DataType.INT64)
    inner = [op.Gather(ends, op.Constant(value_ints=[expert])) for expert in range(matrices.shape[0] - 1)]
    first_axis = op.Constant(value_ints=[0])
    bounds = [first_axis, *inner, op.Shape(rows, end=1)]
    products = [
        op.MatMul(
            op.Slice(rows, bounds[expert], bounds[expert + 1], first_axis),
            op.Gather(weights, op.Constant(value_int=expert)),
        )
        for expert in range(matrices.shape[0])
    ]
    return op.Concat(*products, axis=0)
