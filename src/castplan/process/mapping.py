"""Keeps the copies of a large model's weights in mapped files, which the system can drop and read again as it likes."""

import ctypes
import sys
from typing import Any

import torch
from torch import Tensor

from castplan.base.scratch import Scratch

LARGE_BYTES = 3 << 28  # Of FP32 weights. With fewer, a few copies of them fit in any machine that converts models.
WORTH_A_FILE = 1 << 16


def is_large(fp32_bytes: int) -> bool:
    return fp32_bytes >= LARGE_BYTES


class Mapper:
    def __init__(self, fp32_bytes: int) -> None:
        """Windows cannot remove a file that is mapped, so there the tensors stay in memory."""
        self._folder = Scratch() if is_large(fp32_bytes) and sys.platform != "win32" else None

    def kept(self, tensor: Tensor) -> Tensor:
        """The same values. The file has no name, so its room is freed with the tensor. No write reaches it."""
        if self._folder is None or not tensor.is_cpu or tensor.layout != torch.strided or tensor.nbytes < WORTH_A_FILE:
            return tensor
        path, storage = self._folder.path / "weight", tensor.untyped_storage()
        try:
            with path.open("wb") as file:
                file.write(torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data)
            mapped: Any = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=storage.nbytes())
        finally:
            path.unlink(missing_ok=True)
        return tensor.new_empty(0).set_(mapped, tensor.storage_offset(), tensor.shape, tensor.stride())


def give_back_freed_memory() -> None:
    """The GNU C library keeps what a process has freed, which another process then cannot have."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
