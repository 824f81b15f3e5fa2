"""A matrix that only a kernel's prepared form holds."""

import threading
from itertools import groupby
from typing import Protocol

import torch
from cachetools import LRUCache
from torch.nn import functional

from castplan.kernels.kernel import Epilogue, Kernel

# A lookup restores the whole block that its row is in, and a product makes one call for each block.
_ROWS_IN_A_BLOCK = 1024
_SHARE_OF_ROWS_KEPT = 1 / 16
_FEWEST_ROWS_TO_SPLIT = 512  # A smaller matrix would save too little for the time of a second call.
_NOTHING_AFTER = Epilogue()


class Packed(Protocol):
    """A weight matrix of shape (out, in), held in a kernel's own form."""

    def linear(self, activation: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor: ...

    def matrix(self) -> torch.Tensor: ...

    def rows(self, indices: torch.Tensor) -> torch.Tensor: ...


def pack(kernel: Kernel, matrix: torch.Tensor, is_table: bool) -> Packed:
    """A kernel may pad each row to a multiple of its step. A few columns past a multiple are then held apart."""
    step = kernel.row_step
    steps, extra = divmod(matrix.shape[1], step)
    if steps and extra and len(matrix) >= _FEWEST_ROWS_TO_SPLIT:
        most, last = matrix.split([steps * step, extra], 1)
        if extra <= step // 4:
            return _WithPlainColumns(_Blocks(kernel, most, is_table), kernel.rounded(last))
        # Pairs cost arithmetic, which a layer would feel on a prompt. A table's product is for the last token alone.
        if extra <= step // 2 and is_table:
            return _WithPairedColumns(_Blocks(kernel, most, is_table), kernel, last)
    return _Blocks(kernel, matrix, is_table)


class _Blocks:
    """A table that is also looked up is packed in blocks of rows."""

    def __init__(self, kernel: Kernel, matrix: torch.Tensor, is_table: bool) -> None:
        self._kernel, self.shape, self._dtype = kernel, matrix.shape, matrix.dtype
        self._height = _ROWS_IN_A_BLOCK if is_table else len(matrix)
        self._blocks = [kernel.prepare(block, None, ()) for block in matrix.split(self._height)]
        self._recent: LRUCache[int, torch.Tensor] = LRUCache(max(int(len(matrix) * _SHARE_OF_ROWS_KEPT), 1))
        self._lock = threading.Lock()

    def linear(self, activation: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if len(self._blocks) == 1:
            return self._kernel.run(activation, self._blocks[0], bias, (), _NOTHING_AFTER)
        biases = [None] * len(self._blocks) if bias is None else bias.split(self._height)
        pairs = zip(self._blocks, biases, strict=True)
        return torch.cat([self._kernel.run(activation, block, part, (), _NOTHING_AFTER) for block, part in pairs], -1)

    def matrix(self) -> torch.Tensor:
        return torch.cat([self._kernel.restore(block)[0] for block in self._blocks])

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """Text repeats its tokens, so most rows are among the recent ones."""
        wanted = indices.flatten().tolist()
        if not all(0 <= index < self.shape[0] for index in wanted):
            raise IndexError("index out of range in self")
        with self._lock:
            found = {index: self._recent[index] for index in wanted if index in self._recent}
            for block, missing in groupby(sorted(set(wanted) - found.keys()), lambda index: index // self._height):
                restored = self._kernel.restore(self._blocks[block])[0]
                for index in missing:
                    found[index] = self._recent[index] = restored[index % self._height].clone()
        rows = torch.stack([found[index] for index in wanted]) if wanted else torch.empty(0, dtype=self._dtype)
        return rows.view(*indices.shape, self.shape[1])


class _WithPlainColumns:
    """The last columns are FP32, which is smaller than their padding would be."""

    def __init__(self, most: _Blocks, last: torch.Tensor) -> None:
        self._most, self._widths, self._dtype = most, (most.shape[1], last.shape[1]), last.dtype
        self._last = last.t().float().contiguous()
        self._whole_bag = torch.arange(len(self._last), device=last.device), last.new_zeros(1, dtype=torch.int64)

    def linear(self, activation: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        most, last = activation.split_with_sizes(self._widths, -1)
        result = self._most.linear(most, bias)
        if last.numel() == self._widths[1]:  # On one row, this weighted sum is twice as fast as a matmul.
            return result.add_(torch.embedding_bag(self._last, *self._whole_bag, per_sample_weights=last.view(-1))[0])
        result.view(-1, result.shape[-1]).addmm_(last.flatten(0, -2), self._last)
        return result

    def matrix(self) -> torch.Tensor:
        return torch.cat([self._most.matrix(), self._last.t().to(self._dtype)], 1)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return torch.cat([self._most.rows(indices), functional.embedding(indices, self._last.t()).to(self._dtype)], -1)


class _WithPairedColumns:
    """The last columns of two rows fill one packed row: one from the upper half of the matrix, one from the lower."""

    def __init__(self, most: _Blocks, kernel: Kernel, last: torch.Tensor) -> None:
        self._most, self._width = most, last.shape[1]
        halves = functional.pad(last, (0, 0, 0, len(last) % 2)).chunk(2)
        self._pairs = _Blocks(kernel, torch.cat(halves, 1), is_table=True)

    def linear(self, activation: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        most, last = activation.split_with_sizes((self._most.shape[1], self._width), -1)
        zeros = torch.zeros_like(last)
        for_each_half = torch.cat([last, zeros, zeros, last], -1).unflatten(-1, (2, -1))
        rest = self._pairs.linear(for_each_half, None).flatten(-2)
        return self._most.linear(most, bias).add_(rest[..., : self._most.shape[0]])

    def matrix(self) -> torch.Tensor:
        last = torch.cat(self._pairs.matrix().chunk(2, 1))
        return torch.cat([self._most.matrix(), last[: self._most.shape[0]]], 1)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        most, half = self._most.rows(indices), self._pairs.shape[0]
        upper, lower = self._pairs.rows(indices % half).chunk(2, -1)
        return torch.cat([most, torch.where(indices[..., None] < half, upper, lower)], -1)
