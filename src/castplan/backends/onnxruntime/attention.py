"""Attention in ONNX: two matmuls around a softmax, all in the dtype of the operands, as runtimes expect it."""

import math
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat
from onnxscript.onnx_types import TensorType


def attention(
    query: TFloat,
    key: TFloat,
    value: TFloat,
    attn_mask: TensorType | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> TFloat:
    """The translation of `scaled_dot_product_attention`. The exporter reads this signature, and passes `ir.Value`s."""
    if enable_gqa:
        key, value = _with_heads_of(query, key), _with_heads_of(query, value)
    result = _attend(query, key, value, attn_mask, is_causal, scale)
    if attn_mask is None:
        return result
    # Torch gives zeros for a query whose keys are all masked.
    return op.Mul(result, op.Cast(_sees_a_key(attn_mask), to=query.dtype))


def attention_with_padding_unread(
    query: TFloat,
    key: TFloat,
    value: TFloat,
    attn_mask: TensorType | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> TFloat:
    """The same without the zeros. In a generation, only padding has all its keys masked, and nothing reads it."""
    if enable_gqa:
        key, value = _with_heads_repeated(query, key), _with_heads_repeated(query, value)
    return _attend(query, key, value, attn_mask, is_causal, scale)


FOR_GENERATION = {torch.ops.aten.scaled_dot_product_attention.default: attention_with_padding_unread}


def _attend(query: Any, key: Any, value: Any, mask: Any, is_causal: bool, scale: Any) -> Any:
    dtype, rank = query.dtype, len(key.shape)
    if scale is None and isinstance(query.shape[-1], int):
        scale = query.shape[-1] ** -0.5
    if scale is None:
        scale = op.Reciprocal(op.Sqrt(op.Cast(_size(query, -1), to=ir.DataType.FLOAT)))
    # The query is scaled first, because the unscaled scores could overflow.
    if isinstance(scale, ir.Value):
        query = op.Mul(query, op.Cast(scale, to=dtype))
    elif scale != 1:
        query = op.Mul(query, _constant(scale, dtype))
    scores = op.MatMul(query, op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2]))

    may_hide_a_row = mask is not None and mask.dtype == ir.DataType.BOOL
    if is_causal:
        rows, columns = (op.Range(0, _size(factor, -2), 1) for factor in (query, key))
        mask = op.GreaterOrEqual(op.Unsqueeze(rows, [1]), columns)
    if is_causal or may_hide_a_row:  # Half of the range is left, so that adding a score cannot overflow.
        scores = op.Add(scores, op.Where(mask, _constant(0, dtype), _constant(float(dtype.min) / 2, dtype)))
    elif mask is not None:
        # A row of nothing but -inf would give NaN, which the next layer's keys would spread to the other rows.
        mask = op.Where(op.Cast(_sees_a_key(mask), to=ir.DataType.BOOL), _typed(mask, dtype), _constant(0, dtype))
        scores = op.Add(scores, mask)
    return op.MatMul(op.Softmax(scores, axis=-1), value)


def _sees_a_key(mask: Any) -> Any:
    """For each query, 1 if the mask leaves it a key, or else 0."""
    if mask.dtype != ir.DataType.BOOL:
        mask = op.Greater(mask, _constant(-math.inf, mask.dtype))
    return op.ReduceMax(op.Cast(mask, to=ir.DataType.INT32), [-1], keepdims=1)


def _typed(tensor: Any, dtype: ir.DataType) -> Any:
    return tensor if tensor.dtype == dtype else op.Cast(tensor, to=dtype)


def _with_heads_repeated(query: Any, shared: Any) -> Any:
    """The same as `_with_heads_of`, in the form that OpenVINO fuses with a cache. The heads must be known."""
    heads, own = query.shape[1], shared.shape[1]
    if heads == own:
        return shared
    repeated = op.Expand(op.Unsqueeze(shared, [2]), [1, 1, heads // own, 1, 1])
    return op.Reshape(repeated, [0, heads, -1, shared.shape[3]])


def _with_heads_of(query: Any, shared: Any) -> Any:
    """Repeats each head of a key or value for the heads of the query that share it."""
    if query.shape[-3] == shared.shape[-3]:
        return shared
    heads = _size(query, -3)
    return op.Gather(shared, op.Div(op.Range(0, heads, 1), op.Div(heads, _size(shared, -3))), axis=-3)


def _size(tensor: Any, axis: int) -> Any:
    return op.Gather(op.Shape(tensor), _constant(axis, ir.DataType.INT64))


def _constant(number: float, dtype: ir.DataType) -> Any:
    return op.Constant(value=ir.tensor(number, dtype))
