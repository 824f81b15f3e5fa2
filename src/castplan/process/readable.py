"""Tells whether castplan can look at a tensor's numbers."""

import torch


def has_readable_values(tensor: torch.Tensor) -> bool:
    """False for a sparse, sharded or fake tensor, and for one inside `vmap` or a CUDA graph's capture."""
    functorch = torch._C._functorch
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        return False
    is_wrapped = functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor)
    return not is_wrapped and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
