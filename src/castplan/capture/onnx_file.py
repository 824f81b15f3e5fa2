"""Tells an ONNX model from a torch one, and reads its samples. It needs none of ONNX's packages."""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy
import torch

from castplan.base.errors import CastplanError, summary
from castplan.base.scratch import Scratch
from castplan.inputs.arrays import as_tensor, is_plain
from castplan.inputs.samples import Batch, Stream, Streams
from castplan.inputs.spool import Mapped, Spool
from castplan.process._compat import pytree

_FIRST_FIELD = b"\x08"  # A model's first field is its IR version.


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    folder: Scratch | None = field(default=None, compare=False)  # It holds a model that was given in memory.

    def __fspath__(self) -> str:
        return str(self.path)


def onnx_file_for(model: object) -> OnnxFile | None:
    """The file for an ONNX model that is given as a path or a `ModelProto`, and None for any other model."""
    if isinstance(model, OnnxFile):
        return model
    if isinstance(model, getattr(sys.modules.get("onnx"), "ModelProto", ())):
        folder = Scratch()
        sys.modules["onnx"].save(model, folder.path / "model.onnx")
        return OnnxFile(folder.path / "model.onnx", folder)
    if not isinstance(model, str | os.PathLike) or not Path(model).is_file():
        return None
    with Path(model).open("rb") as file:
        return OnnxFile(Path(model)) if Path(model).suffix.lower() == ".onnx" or file.read(1) == _FIRST_FIELD else None


def onnx_frontend() -> Any:
    try:
        return import_module("castplan.capture.onnx.capture")
    except ImportError as error:
        raise CastplanError(
            f'An ONNX model needs a package ({summary(error)}). Install the extra: pip install ".[onnx]"'
        ) from error


def with_arrays_read(samples: Any) -> Any:
    """The same samples, with each batch a `Batch`. It may then hold NumPy arrays, text, or nothing at all."""
    if isinstance(samples, Spool | Mapped | Streams) or samples is None:
        return samples
    if isinstance(samples, Stream):
        steps = samples.steps
        is_listed = isinstance(steps, Iterable) and not isinstance(steps, torch.Tensor | numpy.ndarray | Mapping)
        return Stream(map(_as_batch, steps), samples.carry) if is_listed else samples
    if isinstance(samples, torch.Tensor | numpy.ndarray | tuple | Mapping):
        return [_as_batch(samples)]
    if isinstance(samples, str | bytes) or not isinstance(samples, Iterable):
        return samples
    return (with_arrays_read(sample) if isinstance(sample, Stream) else _as_batch(sample) for sample in samples)


def _as_batch(item: Any) -> Batch:
    def copied(leaf: Any) -> Any:
        """A loader may reuse its buffers."""
        if isinstance(leaf, numpy.ndarray):
            return as_tensor(leaf) if is_plain(leaf.dtype) else leaf.copy()
        return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf

    if isinstance(item, Mapping):
        item = Batch((), dict(item))
    elif not isinstance(item, Batch):
        item = Batch(tuple(item) if isinstance(item, tuple | list) else (item,), {})
    return pytree.tree_map(copied, item)
