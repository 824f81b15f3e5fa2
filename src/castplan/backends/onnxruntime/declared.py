"""What the runtimes for ONNX read from a file."""

import onnx_ir as ir

from ...worker.session import Input


def declared_inputs(graph: ir.Graph) -> list[Input]:
    return [(str(value.name), _dtype_of(value), False) for value in graph.inputs if not value.is_initializer()]


def has_bfloat16(graph: ir.Graph) -> bool:
    casts = (node.attributes["to"].as_int() for node in graph.all_nodes() if node.op_type == "Cast")
    return ir.DataType.BFLOAT16 in (*casts, *(value.dtype for value in (*graph.inputs, *graph.initializers.values())))


def _dtype_of(value: ir.Value) -> str | None:
    """None for a sequence or for text."""
    is_numbers = isinstance(value.type, ir.TensorType) and value.dtype not in (None, ir.DataType.STRING)
    return value.dtype.numpy().name if is_numbers and value.dtype else None


def declared_shapes(graph: ir.Graph) -> list[list[int | None]]:
    shapes = (value.shape or () for value in graph.inputs if not value.is_initializer())
    return [[size if isinstance(size, int) else None for size in shape] for shape in shapes]
