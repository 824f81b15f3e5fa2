"""Works through a large output a few rows at a time. Logits can take a gigabyte, and so would each step on them."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from castplan.process.devices import with_float64

_ELEMENTS = 1 << 18  # So many stay in a CPU's cache.


def in_pieces(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """The same rows of tensors that have one shape. Those of a contiguous tensor are views."""
    first = tensors[0]
    if first.numel() <= _ELEMENTS or first.layout != torch.strided or not first.is_cpu:
        return [tensors]
    width = first.shape[-1]
    return zip(*(tensor.reshape(-1, width).split(max(_ELEMENTS // width, 1)) for tensor in tensors), strict=True)


def by_row(measure: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`measure` gives one number for each row of the pieces that it is given."""
    return torch.cat([measure(*pieces).flatten() for pieces in in_pieces(*tensors)])


def norm(of: Callable[..., Tensor], *tensors: Tensor) -> float:
    """The Euclidean norm of what `of` makes of the tensors, element by element."""
    parts = (with_float64(of(*pieces)) for pieces in in_pieces(*tensors))
    return math.hypot(*(torch.linalg.vector_norm(part, dtype=torch.float64).item() for part in parts))


def finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)
