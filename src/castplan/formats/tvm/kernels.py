"""Convolution and matmul as tensor expressions over tiles, with the right operand packed into panels.

A panel holds the columns of one tile, `[..., terms, columns]`, so that the inner loop reads it from end to end.
`schedules.py` finds the stages here by their names.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from tvm import te, tirx

from castplan.formats.tvm.cpus import Arithmetic, Cpu
from castplan.formats.tvm.tiling import Blocks, Tile, best_tile, blocks_of

BLOCK_SUMS, TILE_SUMS = "block_sums", "tile_sums"

Index = Sequence[Any]
Term = Callable[[Index, Any, Any, Any, Index], tuple[Any, Any]]  # (batch, row, panel, lane, position) -> two factors


@dataclass(frozen=True)
class Product:
    """What both kernels share: `[*batch, rows, groups * columns]` sums of `window * channels` terms each."""

    cpu: Cpu
    operand_dtype: str
    sum_dtype: str
    shape: tuple[int, ...]
    channels: int
    window: tuple[int, ...] = ()
    groups: int = 1

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.channels == 1

    @property
    def is_in_blocks(self) -> bool:
        return self.sum_dtype == "float16"

    @property
    def blocks(self) -> Blocks:
        return blocks_of(self.window, self.channels) if self.is_in_blocks else Blocks((), self._loops, self.channels)

    @property
    def columns(self) -> int:
        """How many outputs side by side may share a panel."""
        return self.shape[-1] if self.is_depthwise else self.shape[-1] // self.groups

    @property
    def tile(self) -> Tile:
        lanes = self.cpu.vector_bits // (8 * numpy.dtype(self.sum_dtype).itemsize)
        lanes = max(lanes, 8) if self._has_fmlal else lanes  # fmlal and fmlal2 each take half of one vector.
        registers = self.cpu.vector_registers * 3 // 5 if self._has_fmlal else self.cpu.vector_registers
        tile = best_tile(self.shape[-2], self.columns, lanes, registers, not self.is_depthwise)
        if self.groups == 1:
            return tile
        return Tile(tile.rows, max(width for width in range(1, tile.columns + 1) if self.columns % width == 0))

    @property
    def left_dtype(self) -> str:
        """Without fmlal, the left operand is widened once, ahead of the many times that it is read."""
        return self.operand_dtype if self._has_fmlal else self.sum_dtype

    @property
    def _has_fmlal(self) -> bool:
        return self.cpu.arithmetic is Arithmetic.FMLAL and self.operand_dtype == "float16"

    @property
    def _loops(self) -> tuple[int, ...]:
        return (*self.window, 1, self.channels)


def pack_constant(weight: numpy.ndarray, product: Product) -> numpy.ndarray:
    """`[columns, *window, channels]` becomes `[panels, *window, channels, tile columns]`."""
    width, zeros = product.tile.columns, product.blocks.channels - product.channels
    padded = numpy.pad(weight, [(0, -len(weight) % width), *[(0, 0)] * len(product.window), (0, zeros)])
    return numpy.ascontiguousarray(numpy.moveaxis(padded.reshape(-1, width, *padded.shape[1:]), 1, -1))


def pack(read: Callable[[Index, Any, Index, Any], Any], batch: Sequence[int], product: Product) -> te.Tensor:
    """The same layout for an operand that is computed, given as `read(batch, column, window position, channel)`."""
    width, columns = product.tile.columns, product.shape[-1]

    def element(*index: Any) -> Any:
        panel, *position, channel, lane = index[len(batch) :]
        column = _clamped(panel * width + lane, columns, width)
        return _or_zero([channel < product.channels], read(index[: len(batch)], column, position, channel))

    shape = (*batch, math.ceil(columns / width), *product.window, product.blocks.channels, width)
    return te.compute(shape, element, name="panels")


def matmul(left: te.Tensor, panels: te.Tensor, product: Product) -> te.Tensor:
    left = _staged(left, product, ())

    def term(batch: Index, row: Any, panel: Any, lane: Any, position: Index) -> tuple[Any, Any]:
        return (
            left(*_broadcast(batch, left.shape[:-2]), row, *position),
            panels(*_broadcast(batch, panels.shape[:-3]), panel, *position, lane),
        )

    return _contract(term, product)


def convolution(image: te.Tensor, panels: te.Tensor, product: Product, attrs: Any) -> te.Tensor:
    """`image` and the result have their channels last."""
    image = _staged(image, product, attrs.padding)
    width, per_group = product.tile.columns, product.shape[-1] // product.groups

    def term(batch: Index, row: Any, panel: Any, lane: Any, position: Index) -> tuple[Any, Any]:
        *offsets, channel = position
        steps = zip((*batch[1:], row), attrs.strides, offsets, attrs.dilation, strict=True)
        pixel = [place * stride + offset * dilation for place, stride, offset, dilation in steps]
        column = panel * width + lane if product.is_depthwise else panel * width
        group = column // per_group if product.groups > 1 else 0
        return image(batch[0], *pixel, group * product.blocks.channels + channel), panels(panel, *position, lane)

    return _contract(term, product)


def _contract(term: Term, product: Product) -> te.Tensor:
    *batch, rows, columns = product.shape
    tile, blocks = product.tile, product.blocks
    tiles = (*batch, math.ceil(rows / tile.rows), math.ceil(columns / tile.columns))
    has_stages = math.prod(blocks.outer) > 1

    def block_sum(*index: Any) -> Any:
        *batch_index, band, panel = index[: len(tiles)]
        *outer, row, lane = index[len(tiles) :]
        inner = _reduction_axes(blocks.inner)
        *offsets, block, channel = (*(outer or [0] * len(blocks.outer)), *inner)
        position = (*offsets, block * blocks.inner[-1] + channel)
        a, b = term(batch_index, _clamped(band * tile.rows + row, rows, tile.rows), panel, lane, position)
        return te.sum(a.astype(product.sum_dtype) * b.astype(product.sum_dtype), axis=inner)

    def tile_sum(*index: Any) -> Any:
        outer = _reduction_axes(blocks.outer)
        return te.sum(partial(*index[:-2], *outer, *index[-2:]).astype("float32"), axis=outer)

    def untiled(*index: Any) -> Any:
        *batch_index, row, column = index
        place = row // tile.rows, column // tile.columns, row % tile.rows, column % tile.columns
        return sums(*batch_index, *place).astype(product.sum_dtype)

    if has_stages:
        partial = te.compute((*tiles, *blocks.outer, tile.rows, tile.columns), block_sum, name=BLOCK_SUMS)
    sums = te.compute((*tiles, tile.rows, tile.columns), tile_sum if has_stages else block_sum, name=TILE_SUMS)
    return te.compute(product.shape, untiled, name="untiled")


def _staged(left: te.Tensor, product: Product, padding: Sequence[int]) -> te.Tensor:
    """The left operand with its borders and whole blocks of channels, so that the inner loop tests nothing."""
    channels = product.blocks.channels
    if not any(padding) and channels == product.channels and str(left.dtype) == product.left_dtype:
        return left
    *sizes, _ = map(int, left.shape)
    unpadded = [0] * (len(sizes) - len(padding) // 2)
    before, after = unpadded + list(padding[: len(padding) // 2]), unpadded + list(padding[len(padding) // 2 :])

    def element(*index: Any) -> Any:
        place = [each - border for each, border in zip(index, before, strict=False)]
        inside = [tirx.all(each >= 0, each < size) for each, size in zip(place, sizes, strict=True)]
        channel = index[-1]
        if channels != product.channels:
            inside.append(channel % channels < product.channels)
            channel = channel // channels * product.channels + channel % channels
        return _or_zero(inside, left(*place, channel).astype(product.left_dtype))

    shape = [*map(sum, zip(sizes, before, after, strict=True)), product.groups * channels]
    return te.compute(shape, element, name="staged")


def _or_zero(conditions: Sequence[Any], value: Any) -> Any:
    return tirx.if_then_else(tirx.all(*conditions), value, tirx.const(0, str(value.ty)))


def _clamped(index: Any, size: int, step: int) -> Any:
    """The last tile may hang over the edge. It repeats the last row or column there, and those sums are dropped."""
    return tirx.min(index, size - 1) if size % step else index


def _broadcast(index: Index, sizes: Sequence[Any]) -> list[Any]:
    return [each if int(size) > 1 else 0 for each, size in zip(index[len(index) - len(sizes) :], sizes, strict=True)]


def _reduction_axes(extents: Sequence[int]) -> list[Any]:
    return [te.reduce_axis((0, extent), name=f"k{number}") for number, extent in enumerate(extents)]
