"""Reads one batch from an array file. Nothing here runs code from the file."""

import pickle
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import torch

from castplan.base.errors import CastplanError
from castplan.torchlib._compat import pytree

# Token ids are often stored in these, and torch indexes with int64. Bytes and int16 are pixels and sound.
_INDEX_DTYPES = (torch.int32, torch.uint16, torch.uint32, torch.uint64)


def _npy(path: Path) -> torch.Tensor:
    # Mapped, so that a header that promises more than the file holds fails at once.
    return _tensor(numpy.load(path, mmap_mode="r", allow_pickle=False))


def _npz(path: Path) -> Mapping[str, torch.Tensor] | tuple[torch.Tensor, ...]:
    with path.open("rb") as file, numpy.load(file, allow_pickle=False) as archive:
        tensors = {name: _tensor(archive[name]) for name in archive.files}
    if all(re.fullmatch(r"arr_\d+", name) for name in tensors):  # numpy.savez(path, x, y) gives such names.
        return tuple(tensors[name] for name in sorted(tensors, key=lambda name: int(name[4:])))
    return tensors


def _pt(path: Path) -> Any:
    advice = "Save a tensor, a tuple of arguments or a dict of them: torch.save(dict(batch), path)."
    try:
        content = torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        if "weights_only" not in str(error):
            raise
        raise CastplanError(
            f"{path} is damaged, or holds more than tensors, and samples are never unpickled as code. {advice}"
        ) from error
    if isinstance(content, list) and len(content) > 1:
        raise CastplanError(f"{path} holds a list, which could be several batches or the arguments of one. {advice}")
    return content


ARRAY_READERS: dict[str, Callable[[Path], Any]] = {
    ".npz": _npz,
    ".npy": _npy,
    ".safetensors": safetensors.torch.load_file,
    ".pt": _pt,
    ".pth": _pt,
}


def read_arrays(path: Path) -> Any:
    return pytree.tree_map_only(torch.Tensor, _usual_dtype, ARRAY_READERS[path.suffix.lower()](path))


def unpacked_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:  # zipfile never gives more than an entry declares.
        return sum(entry.file_size for entry in archive.infolist())


def _tensor(array: numpy.ndarray) -> torch.Tensor:
    if array.dtype.kind not in "biufc":
        raise ValueError(f"it holds an array of {array.dtype}, not of numbers")
    return torch.from_numpy(numpy.array(array, array.dtype.newbyteorder("="), order="C"))


def _usual_dtype(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in _INDEX_DTYPES:
        return tensor.long()
    if not tensor.is_floating_point():
        return tensor
    narrowed = tensor.float()
    if tensor.dtype == torch.float64 and not narrowed.isinf().equal(tensor.isinf()):
        raise ValueError("it holds a number that is too large for float32")
    return narrowed
