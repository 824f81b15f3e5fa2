"""Emulates float16 kernels that also sum in float16, one term after another, as ONNX Runtime's do on ARM CPUs."""

import math
from typing import Any

import torch
from torch.nn import functional

from castplan.ops.attention import for_each_query_head
from castplan.process._compat import TorchDispatchMode, operator_name


class HalfSums(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator_name(function), kwargs or {}
        if not (args and isinstance(args[0], torch.Tensor) and args[0].dtype == torch.float16):
            return function(*args, **kwargs)
        if name in ("aten::mm", "aten::bmm"):
            return _product(*args)
        if name in ("aten::addmm", "aten::baddbmm"):
            return _product(*args[1:]) * kwargs.get("alpha", 1) + args[0] * kwargs.get("beta", 1)
        if name == "aten::convolution" and not args[6]:
            return _convolution(*args[:6], groups=args[8])
        if name == "aten::_scaled_dot_product_flash_attention_for_cpu":
            return _attention(function, *args, **kwargs)
        return function(*args, **kwargs)


def summed_in_order(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right`, rounded once for each term, as `fmla` rounds."""
    terms = zip(left.unsqueeze(-1).unbind(-2), right.contiguous().unsqueeze(-3).unbind(-2), strict=True)
    total = torch.mul(*next(terms))
    for a, b in terms:
        total.addcmul_(a, b)
    return total


def patches(image: torch.Tensor, weight: torch.Tensor, given: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Both operands of a convolution as `[groups, pixels or filters, *window, channels]`."""
    window = weight.shape[2:]
    padding, stride, dilation = ((list(given[name]) * 3)[: len(window)] for name in ("padding", "stride", "dilation"))
    image = functional.pad(image, [border for border in reversed(padding) for _side in range(2)])
    for axis, size in enumerate(window):
        image = image.unfold(2 + axis, (size - 1) * dilation[axis] + 1, stride[axis])[..., :: dilation[axis]]
    pixels = image.unflatten(1, (given["groups"], -1)).movedim((1, 2), (0, -1)).flatten(1, 1 + len(window))
    return pixels, weight.unflatten(0, (given["groups"], -1)).movedim(2, -1)


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return summed_in_order(left, right) if left.shape[-1] else left @ right


def _attention(kernel: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """In a file, the weights and the values meet in a matmul of their own."""
    key, value = for_each_query_head(query, key, value)
    scores = query.float() @ key.float().mT * (kwargs.get("scale") or query.shape[-1] ** -0.5)
    if kwargs.get("attn_mask") is not None:
        scores += kwargs["attn_mask"]
    if any(args[1:2]) or kwargs.get("is_causal"):
        scores += torch.full(scores.shape[-2:], -math.inf).triu(1)
    result, *others = kernel(query, key, value, *args, **kwargs)
    return result.copy_(_product(scores.softmax(-1).nan_to_num().half(), value)), *others


def _convolution(image: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, *, groups: int) -> Any:
    given = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    shape = torch.convolution(
        image.to("meta"), weight.to("meta"), None, stride, padding, dilation, False, [0], groups
    ).shape
    left, right = (
        factor.reshape(*factor.shape[:2], math.prod(factor.shape[2:])) for factor in patches(image, weight, given)
    )
    channels_last = _product(left, right.mT).movedim(0, 1).reshape(shape[0], *shape[2:], shape[1])
    return (channels_last if bias is None else channels_last + bias).movedim(-1, 1).contiguous()
