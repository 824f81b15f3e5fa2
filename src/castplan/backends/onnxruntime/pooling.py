"""Adaptive average pooling in ONNX, for any input size. The stock exporter fixes the windows at the example's."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat
from onnxscript.onnx_types import INT64


def adaptive_average(self: TFloat, output_size: Sequence[INT64]) -> TFloat:
    """The exporter reads this signature, and passes `ir.Value`s and numbers."""
    return _pooled(self, list(output_size))


def _pooled(x: Any, counts: list[Any]) -> Any:
    dtype, rank, sizes = x.dtype, len(x.shape), x.shape[-len(counts) :]
    pairs = list(zip(sizes, counts, strict=True))
    if rank == len(counts) + 2 and all(isinstance(n, int) and isinstance(k, int) and n % k == 0 for n, k in pairs):
        window = [size // count for size, count in pairs]
        return op.AveragePool(x, kernel_shape=window, strides=window)
    x = op.Cast(x, to=ir.DataType.FLOAT)
    first = rank - len(counts)
    for count in reversed(counts):  # Each turn pools the last axis, and moves it in front of the other pooled ones.
        size = op.Gather(op.Shape(x), _integer(-1))
        x = op.MatMul(x, _windows(size, _integer(count) if isinstance(count, int) else op.Squeeze(count)))
        x = op.Transpose(x, perm=[*range(first), rank - 1, *range(first, rank - 1)])
    return op.Cast(x, to=dtype)


def _windows(size: Any, count: Any) -> Any:
    """A matrix with a row for each input position and a column for each window, which holds its weights."""
    zero, one = _integer(0), _integer(1)
    positions, windows = op.Unsqueeze(op.Range(zero, size, one), [1]), op.Range(zero, count, one)
    # Window w reaches from floor(w * size / count) up to ceil((w + 1) * size / count).
    has_begun = op.Less(op.Mul(windows, size), op.Mul(op.Add(positions, one), count))
    has_not_ended = op.Less(op.Mul(positions, count), op.Mul(op.Add(windows, one), size))
    inside = op.Cast(op.And(has_begun, has_not_ended), to=ir.DataType.FLOAT)
    return op.Div(inside, op.ReduceSum(inside, [0], keepdims=1))


def _integer(number: int) -> Any:
    return op.Constant(value=ir.tensor(number, ir.DataType.INT64))
