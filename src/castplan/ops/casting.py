"""The edits of a plan as ATen ops, and the emulation of low kernels.

Each function here makes its ops through `emit(operator, *arguments)`, which runs one or adds it to a graph.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from castplan.core.edits import Read
from castplan.core.precisions import FP32, LOW_FORMATS
from castplan.core.rules import Kind
from castplan.process._compat import pytree

aten = torch.ops.aten

Emit = Callable[..., Any]

LOW = tuple(getattr(torch, name) for name in LOW_FORMATS)
# An RNN rounds its state at every step, so only its real kernel shows its error.
EMULATED = (Kind.MATMUL, Kind.CONVOLUTION, Kind.ATTENTION)
ATTENTION = "aten::scaled_dot_product_attention"
_PIECE = 1 << 22  # A linear layer with more elements than this is emulated in pieces.
_LOWEST = torch.finfo(torch.float32).min
_SWALLOWS_SCORES = float(1 << 25)  # Beside this, FP32 counts in steps of 4.


def run_now(operator: Any, *arguments: Any) -> Any:
    return arguments[0].to(arguments[1]) if operator is aten.to.dtype else operator(*arguments)  # The method is faster.


def cast(emit: Emit, tensor: Any, dtype: str) -> Any:
    return emit(aten.to.dtype, tensor, getattr(torch, dtype))


def read_as(emit: Emit, tensor: Any, read: Read) -> Any:
    """`tensor` must be FP32 if it is to be scaled."""
    if read.scale != 1:
        tensor = emit(aten.mul.Tensor, tensor, read.scale)
    if not read.saturates:
        return cast(emit, tensor, read.dtype)
    # A huge negative stays finite and -inf stays -inf, because they differ on a row that is masked throughout.
    finite = emit(aten.clamp_min.default, tensor, -LOW_FORMATS[read.dtype].largest / 2)
    infinite = emit(aten.eq.Scalar, tensor, -math.inf)
    return emit(aten.masked_fill.Scalar, cast(emit, finite, read.dtype), infinite, -math.inf)


def levelled(emit: Emit, query: Any, mask: Any, dtype: str) -> tuple[Any, Any]:
    """The query and the additive mask for low attention, such that a row that is masked throughout is as in FP32.

    Each row of the mask is raised until its largest number is 0, which changes no softmax and keeps its digits. Where
    that number would swallow every score in FP32, the query becomes zeros, so that the scores count for nothing.
    """
    wide = cast(emit, mask, FP32)
    padded = emit(aten.constant_pad_nd.default, wide, [0, 1], _LOWEST)  # There may be no keys, or none above -inf.
    top = emit(aten.amax.default, padded, [-1], True)
    keeps_scores = cast(emit, emit(aten.gt.Scalar, top, -_SWALLOWS_SCORES), dtype)
    raised = read_as(emit, emit(aten.sub.Tensor, wide, top), Read(dtype, saturates=True))
    return emit(aten.mul.Tensor, query, keeps_scores), raised


def attention_with_levelled_mask(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: Any = None, *rest: Any, **options: Any
) -> torch.Tensor:
    """Runs low attention now. Its additive mask is not cast yet, because levelling needs the digits."""
    is_causal_bias = type(attn_mask).__name__ == "CausalBias"  # It is a float tensor that holds no numbers.
    if attn_mask is not None and not is_causal_bias and attn_mask.dtype not in (torch.bool, query.dtype):
        query, attn_mask = levelled(run_now, query, attn_mask, str(query.dtype).removeprefix("torch."))
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, attn_mask, *rest, **options)


def scaled_back(emit: Emit, result: Any, scales: tuple[float, float]) -> Any:
    return emit(aten.mul.Tensor, cast(emit, result, FP32), 1 / math.prod(scales))


def emulated(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What a low kernel that sums in FP32 gives, at the speed of the FP32 kernel."""
    tensors = (leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    if len(dtypes) != 1 or (low := dtypes.pop()) not in LOW:  # Mixed dtypes must fail as they would in the real kernel.
        return function(*args, **kwargs)
    if function is aten.linear.default and args[1].dim() == 2 and args[1].numel() > _PIECE and not kwargs:
        # An output layer can be half of a model, and its FP32 copy would double the memory that converting takes.
        x, *parameters = (argument for argument in args if argument is not None)
        pieces = zip(*(parameter.split(max(_PIECE // x.shape[-1], 1)) for parameter in parameters), strict=True)
        return torch.cat([function(x.float(), *(part.float() for part in piece)).to(low) for piece in pieces], -1)
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype == low else x, (args, kwargs))
    return function(*args, **kwargs).to(low)
