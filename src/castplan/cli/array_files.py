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
from castplan.process._compat import pytree

LARGEST_SAMPLE = 4 << 30  # The most bytes that one file may unpack to.
MOST_ITEMS, DEEPEST = 100_000, 32  # For the lists, tuples and dicts of a .pt file, and what they hold.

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
    _check_extent(path, content)
    if isinstance(content, list) and len(content) > 1:
        raise CastplanError(f"{path} holds a list, which could be several batches or the arguments of one. {advice}")
    return content


def _check_extent(path: Path, content: Any) -> None:
    """A pickle stores a repeated list once, and a tensor may repeat one number, so a small file can hold a lot."""
    level, items, size = [content], 0, 0
    for _ in range(DEEPEST):
        below: list[Any] = []
        for item in level:
            if isinstance(item, torch.Tensor) and item.layout == torch.strided:
                size += item.nbytes
            elif isinstance(item, Mapping | list | tuple | set):
                items += len(item)
                if items > MOST_ITEMS:
                    raise CastplanError(
                        f"{path} holds more than {MOST_ITEMS:,} items in its lists, tuples and dicts, the limit for "
                        "one sample file. Store numbers in tensors."
                    )
                below += item.values() if isinstance(item, Mapping) else item
        level = below
    if level:
        raise CastplanError(f"{path} nests deeper than {DEEPEST} levels, the limit for a sample file. Flatten it.")
    check_size(path, size)


_READERS: dict[str, Callable[[Path], Any]] = {
    ".npz": _npz,
    ".npy": _npy,
    ".safetensors": safetensors.torch.load_file,
    ".pt": _pt,
    ".pth": _pt,
}


def read_arrays(path: Path) -> Any:
    return pytree.tree_map_only(torch.Tensor, _usual_dtype, _READERS[path.suffix.lower()](path))


def check_size(path: Path, size: int) -> None:
    if size > LARGEST_SAMPLE:
        raise CastplanError(
            f"{path} unpacks to {size / 2**30:.1f} GiB, above the limit of {LARGEST_SAMPLE >> 30} GiB for one sample "
            "file. Split it into smaller batches."
        )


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
