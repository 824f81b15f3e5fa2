"""The FLOPs of a kernel as a dispatch mode sees it, below the ops that a model calls."""

import math
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from castplan.torchlib._compat import pytree

PACKED_KERNEL = "quantized::linear_dynamic_fp16"


def kernel_flops(function: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """0 for a light one."""
    if function.overloadpacket in flop_registry:
        return flop_registry[function.overloadpacket](*args, **kwargs, out_val=result)
    if name in (PACKED_KERNEL, "mkldnn::_linear_pointwise"):
        return 2 * result.numel() * args[0].shape[-1]
    if name == "mkldnn::_convolution_pointwise":
        weight = next(each for each in args if isinstance(each, torch.Tensor) and each.is_mkldnn)
        return 2 * result.numel() * math.prod(weight.shape[1:])
    if name in ("aten::mv", "aten::addmv"):
        return 2 * args[name == "aten::addmv"].numel()
    if "scaled_dot_product" in name:  # torch has no formula for the CPU's kernel
        is_backward = name.endswith("backward")
        query, key, value = args[is_backward : is_backward + 3]
        scores = math.prod(query.shape[:-1]) * key.shape[-2]
        return (5 if is_backward else 2) * scores * (query.shape[-1] + value.shape[-1])
    if "rnn" in name:
        weights = pytree.tree_leaves(args[1] if isinstance(args[1], list) else args[1:3])
        matrices = sum(each.numel() for each in weights if isinstance(each, torch.Tensor) and each.dim() == 2)
        return (4 if "backward" in name else 2) * math.prod(args[0].shape[:-1]) * matrices
    return 0
