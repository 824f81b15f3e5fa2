"""Sequences of batches that take little memory, however long they are."""

import io
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import IO, Any, TypeVar

import torch

from castplan.base.errors import CastplanError
from castplan.process._compat import pytree

BYTES_IN_MEMORY = 32 << 20

T = TypeVar("T")


@dataclass(frozen=True)
class _OnDisk:
    skeleton: Any  # The item, with a `_Slot` for each tensor.
    start: int
    length: int


@dataclass(frozen=True)
class _Slot:
    position: int


class Spool(Sequence[T]):
    """Reads `items` once. The tensors of those that do not fit in memory wait in a temporary file."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items: list[T | _OnDisk] = []
        self._file: IO[bytes] | None = None
        self.nbytes = 0
        for item in items:
            self.append(item)

    def append(self, item: T) -> None:
        self.nbytes += sum(leaf.nbytes for leaf in pytree.tree_leaves(item) if _is_plain(leaf))
        self._items.append(self._write(item) if self._items and self.nbytes > BYTES_IN_MEMORY else item)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, number: Any) -> Any:
        item = self._items[number]
        return self._read(item) if isinstance(item, _OnDisk) else item

    def _write(self, item: T) -> _OnDisk:
        tensors: list[torch.Tensor] = []

        def take(tensor: torch.Tensor) -> _Slot:
            tensors.append(tensor)
            return _Slot(len(tensors) - 1)

        skeleton, data = pytree.tree_map_only(_is_plain, take, item), io.BytesIO()
        torch.save(tensors, data)
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            start, length = self._file.seek(0, io.SEEK_END), self._file.write(data.getbuffer())
            self._file.flush()
        except OSError as error:
            raise CastplanError(
                f"The samples cannot be kept in the temporary folder ({error.strerror}). Set TMPDIR to a folder "
                "with room for them, or give fewer."
            ) from error
        return _OnDisk(skeleton, start, length)

    def _read(self, item: _OnDisk) -> T:
        assert self._file is not None
        self._file.seek(item.start)
        tensors = torch.load(io.BytesIO(self._file.read(item.length)), weights_only=True)
        return pytree.tree_map_only(_Slot, lambda slot: tensors[slot.position], item.skeleton)


class Mapped(Sequence[T]):
    """Applies `change` each time an item is asked for."""

    def __init__(self, change: Callable[[Any], T], items: Sequence[Any]) -> None:
        self._change, self._items = change, items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, number: Any) -> Any:
        return self._change(self._items[number])


def _is_plain(leaf: object) -> bool:
    return type(leaf) is torch.Tensor and leaf.layout == torch.strided
