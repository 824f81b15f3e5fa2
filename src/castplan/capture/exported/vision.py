"""Lets torchvision's detectors be traced. How many boxes they keep depends on the data, so no trace can know it."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import torch
from torch.nn import functional

from castplan.process._compat import replaced

_OWNERS = ("torchvision.ops", "torchvision.ops.boxes")
_RESIZER = "torchvision.models.detection.transform"
_COUNTERS = ("torchvision.ops.", "torchvision.models.detection.")


@contextmanager
def traceable_torchvision() -> Iterator[None]:
    with ExitStack() as stack:
        for name in _OWNERS:
            if name in sys.modules:
                stack.enter_context(replaced(sys.modules[name], "batched_nms", _batched_nms))
        for name in [name for name in sys.modules if name.startswith(_COUNTERS)]:
            stack.enter_context(replaced(sys.modules[name], "len", _length))
        if _RESIZER in sys.modules:
            stack.enter_context(replaced(sys.modules[_RESIZER].GeneralizedRCNNTransform, "batch_images", _batch_images))
        if poolers := sys.modules.get("torchvision.ops.poolers"):
            stack.enter_context(replaced(poolers, "_infer_scale", _scale_of_example))
        yield


def _scale_of_example(feature: torch.Tensor, image_size: list[Any]) -> float:
    """A pooler keeps the scales of its first call for all later ones, so they need no guard on the sizes."""
    small, large = (size if isinstance(size, int) else size.node.hint for size in (feature.shape[-2], image_size[0]))
    return 2.0 ** round(math.log2(small / large))


def _length(items: Any) -> Any:
    """Python's own `len` insists on a plain number."""
    return items.shape[0] if isinstance(items, torch.Tensor) else len(items)


def _batched_nms(boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float) -> torch.Tensor:
    """Each class's boxes move to a place of their own, so that one suppression serves all the classes."""
    coordinates = torch.cat([boxes.flatten(), boxes.new_zeros(1)])  # An empty tensor has no maximum.
    span = (coordinates.max() - coordinates.min()).long() + 2
    return torch.ops.torchvision.nms(boxes + (idxs.long() * span)[:, None], scores, iou_threshold)


def _batch_images(_: Any, images: list[torch.Tensor], size_divisible: int = 32) -> torch.Tensor:
    """The original rounds with Python's floats and copies into slices, and both fix the size of the images."""

    def padded_size(axis: int) -> Any:
        largest = reduce(torch.sym_max, [image.shape[axis] for image in images])
        return (largest + size_divisible - 1) // size_divisible * size_divisible

    height, width = padded_size(1), padded_size(2)
    return torch.stack([functional.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images])
