"""Converts between torch's tensors and NumPy's arrays, for the runtimes that take arrays."""

from typing import Any

import numpy
import torch


def as_array(tensor: torch.Tensor) -> numpy.ndarray:
    tensor = tensor.detach().cpu().contiguous()
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy()
    import ml_dtypes  # NumPy has no bfloat16 of its own. This package comes with each runtime that takes one.

    return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)


def as_tensor(array: numpy.ndarray) -> Any:
    """A copy of the array as a tensor. Text becomes lists of strings."""
    if array.dtype.kind in "OUS":
        return array.tolist()
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.view(numpy.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.astype(array.dtype.name if is_plain(array.dtype) else numpy.float32, order="C"))


def is_plain(dtype: numpy.dtype) -> bool:
    """Whether it is one of NumPy's own kinds of number, all of which torch has."""
    return dtype.kind in "biufc" and dtype.type.__module__ == "numpy"
