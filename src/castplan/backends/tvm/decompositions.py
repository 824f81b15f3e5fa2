"""How large ops are spelled out for TVM, so that their products reach the tiled kernels and keep their precision."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from castplan.ops.attention import for_each_query_head

aten = torch.ops.aten

# Decomposed, these would put reshapes between a product and its activation, or compute results that nothing reads.
_KEPT_WHOLE = (
    aten.linear.default,
    aten.matmul.default,
    aten.max_pool2d.default,
    aten.max_pool3d.default,
    aten.silu.default,
)


def decompositions() -> Any:
    table = torch.export.default_decompositions()
    for op in _KEPT_WHOLE:
        table.pop(op, None)
    table[aten.scaled_dot_product_attention.default] = _attention
    table[aten.layer_norm.default] = _layer_norm
    table[aten.addmm.default] = table[aten.baddbmm.default] = _scaled_product
    table[aten.convolution.default] = _transposed_convolution
    return table


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """The scores stay FP32, as they do inside torch's kernel: no range check has seen them."""
    if enable_gqa:
        key, value = for_each_query_head(query, key, value)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query.float() @ key.transpose(-1, -2).float() * scale
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        sees_something = (scores != -math.inf).any(-1, keepdim=True)
        weights = torch.where(sees_something, scores.softmax(-1), 0.0)
    return torch.dropout(weights, dropout_p, dropout_p > 0).to(value.dtype) @ value


def _layer_norm(
    x: torch.Tensor,
    shape: Sequence[int],
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> torch.Tensor:
    """The variance is taken around the mean, so that a large offset does not cancel its digits."""
    axes, wide = list(range(x.dim() - len(shape), x.dim())), x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(axes, keepdim=True)
    result = centred * ((centred * centred).mean(axes, keepdim=True) + eps).rsqrt()
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).to(x.dtype)


def _scaled_product(
    addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: float = 1, alpha: float = 1
) -> torch.Tensor:
    if (alpha, beta) == (1, 1):
        return functional.linear(a, b.t(), addend) if a.dim() == 2 else a @ b + addend
    product = a.float() @ b.float() * alpha  # It may not fit float16 until it is scaled.
    return (product + addend.float() * beta if beta else product).to(a.dtype)


def _transposed_convolution(
    image: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Any:
    """A plain convolution, with the filters mirrored, of the image with zeros put between its pixels."""
    if not transposed:
        return NotImplemented
    axes = list(range(2, weight.dim()))
    # One number serves all axes.
    settings = (setting * len(axes) for setting in (stride, padding, dilation, output_padding))
    for axis, step, border, gap, extra in zip(axes, *settings, strict=False):
        later_axes = [0, 0] * (axes[-1] - axis)
        image = functional.pad(image.unsqueeze(axis + 1), [*later_axes, 0, step - 1]).flatten(axis, axis + 1)
        reach = gap * (weight.shape[axis] - 1) - border
        before, after = reach, reach + extra - (step - 1)
        image = functional.pad(image, [*later_axes, max(before, 0), max(after, 0)])
        image = image.narrow(axis, -min(before, 0), image.shape[axis] + min(before, 0) + min(after, 0))
    filters = weight.flip(axes).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return aten.convolution(image, filters, bias, [1], [0], dilation, False, [0], groups)
