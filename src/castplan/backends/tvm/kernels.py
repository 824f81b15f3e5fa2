"""Convolution and matmul as tensor expressions over tiles, with the right operand packed into panels.

A panel holds the columns of one tile, `[..., terms, columns]`, so that the inner loop reads it from end to end.
`schedules.py` finds the stages here by their names.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy
from tvm import te, tirx

from castplan.backends.tvm.cpus import Loop
from castplan.backends.tvm.intrinsics import words_product
from castplan.backends.tvm.product import Product
from castplan.backends.tvm.sizes import Size, ceil_div, is_fixed, plain

BLOCK_SUMS, TILE_SUMS = "block_sums", "tile_sums"

Index = Sequence[Any]
Left = Callable[[Index, Any, Any, Any, Index], Any]  # It takes (batch, row, panel, lane, position).
Right = Callable[[Index, Any, Any, Index], Any]  # It takes (batch, panel, lane, position).


def pack_constant(weight: numpy.ndarray, product: Product) -> numpy.ndarray:
    """`[columns, *window, channels]` becomes `[panels, *window, steps, lanes]`."""
    width, zeros = product.tile.columns, product.blocks.channels - product.channels
    padded = numpy.pad(weight, [(0, -len(weight) % width), *[(0, 0)] * len(product.window), (0, zeros)])
    steps = padded.reshape(-1, width, *padded.shape[1:-1], padded.shape[-1] // product.depth, product.depth)
    panels = numpy.ascontiguousarray(numpy.moveaxis(steps, 1, -2)).reshape(len(steps), *steps.shape[2:-1], -1)
    return panels if product.depth == 1 else panels.view(numpy.uint32)


def pack(read: Callable[[Index, Any, Index, Any], Any], batch: Sequence[Size], product: Product) -> te.Tensor:
    """The same layout for an operand that is computed, given as `read(batch, column, window position, channel)`."""
    width, columns, depth, words = product.tile.columns, product.shape[-1], product.depth, product.rows_at_once

    def element(*index: Any) -> Any:
        panel, *position, step, lane = index[len(batch) :]
        column, first = _clamped(panel * width + lane // words, columns, width), step * depth + lane % words * 2

        def value(channel: Any) -> Any:
            found = read(index[: len(batch)], column, position, channel)
            return _or_zero([channel < product.channels], found if depth == 1 else _bits(found))

        return value(first) if depth == 1 else _word([value(first), value(first + 1)])

    shape = (*batch, ceil_div(columns, width), *product.window, product.blocks.channels // depth, width * words)
    return te.compute(shape, element, name="panels")


def unpacked(panels: te.Tensor, column: Any, channel: Any, product: Product) -> Any:
    """One element of the matrix that was packed."""
    panel, lane, depth = column // product.tile.columns, column % product.tile.columns, product.depth
    if depth == 1:
        return panels(panel, channel, lane)
    word = panels(panel, channel // depth, lane * product.rows_at_once + channel % depth // 2)
    return tirx.reinterpret("float32", word >> (channel % 2 * 16).astype("uint32") << 16).astype("bfloat16")


def matmul(left: te.Tensor, panels: te.Tensor, product: Product) -> te.Tensor:
    left = _staged(left, product, ())

    def row_at(batch: Index, row: Any, panel: Any, lane: Any, position: Index) -> Any:
        return left(*_broadcast(batch, left.shape[:-2]), row, *position)

    def column_at(batch: Index, panel: Any, lane: Any, position: Index) -> Any:
        return panels(*_broadcast(batch, panels.shape[:-3]), panel, *position, lane)

    return _contract(row_at, column_at, product)


def convolution(image: te.Tensor, panels: te.Tensor, product: Product, attrs: Any) -> te.Tensor:
    """`image` and the result have their channels last."""
    image = _staged(image, product, attrs.padding)
    width, per_group = product.tile.columns, product.shape[-1] // product.groups

    def pixel_at(batch: Index, row: Any, panel: Any, lane: Any, position: Index) -> Any:
        *offsets, channel = position
        steps = zip((*batch[1:], row), attrs.strides, offsets, attrs.dilation, strict=True)
        pixel = [place * stride + offset * dilation for place, stride, offset, dilation in steps]
        column = panel * width + lane if product.is_depthwise else panel * width
        group = column // per_group if product.groups > 1 else 0
        return image(batch[0], *pixel, group * product.blocks.channels + channel)

    return _contract(pixel_at, lambda _, panel, lane, position: panels(panel, *position, lane), product)


def _contract(left: Left, right: Right, product: Product) -> te.Tensor:
    """With `bfmmla`, a row of the sums is two rows of the result, and each four lanes are two columns of both."""
    *batch, rows, columns = product.shape
    tile, blocks, depth, at_once = product.tile, product.blocks, product.depth, product.rows_at_once
    tiles = (*batch, ceil_div(rows, tile.rows), ceil_div(columns, tile.columns))
    registers = tile.rows // at_once, tile.columns * at_once
    has_stages = not all(is_fixed(count) and count == 1 for count in blocks.outer)

    def block_sum(*index: Any) -> Any:
        *batch_index, band, panel = index[: len(tiles)]
        *outer, row, lane = index[len(tiles) :]
        inner = _reduction_axes(blocks.inner)
        *offsets, block, step = (*(outer or [0] * len(blocks.outer)), *inner)
        step = block * blocks.inner[-1] + step
        own_rows = [_clamped(band * tile.rows + row * at_once + offset, rows, tile.rows) for offset in range(at_once)]
        a = [[left(batch_index, r, panel, lane, (*offsets, step * depth + k)) for k in range(depth)] for r in own_rows]
        b = right(batch_index, panel, lane, (*offsets, step))
        if depth > 1:
            return te.sum(words_product([_word(list(map(_bits, parts))) for parts in a], b), axis=inner)
        return te.sum(a[0][0].astype(product.sum_dtype) * b.astype(product.sum_dtype), axis=inner)

    def tile_sum(*index: Any) -> Any:
        outer = _reduction_axes(blocks.outer)
        return te.sum(partial(*index[:-2], *outer, *index[-2:]).astype("float32"), axis=outer)

    def untiled(*index: Any) -> Any:
        *batch_index, row, column = index
        inner_row, lane = row % tile.rows, column % tile.columns
        if product.loop is Loop.BFMMLA:
            inner_row, lane = inner_row // 2, lane // 2 * 4 + inner_row % 2 * 2 + lane % 2
        return sums(*batch_index, row // tile.rows, column // tile.columns, inner_row, lane).astype(product.sum_dtype)

    if has_stages:
        partial = te.compute((*tiles, *blocks.outer, *registers), block_sum, name=BLOCK_SUMS)
    attributes = {"rows": tile.rows, "columns": tile.columns, "lanes": product.lanes}
    sums = te.compute((*tiles, *registers), tile_sum if has_stages else block_sum, name=TILE_SUMS, attrs=attributes)
    return te.compute(product.shape, untiled, name="untiled")


def _staged(left: te.Tensor, product: Product, padding: Sequence[int]) -> te.Tensor:
    """The left operand with its borders and whole blocks of channels, so that the inner loop tests nothing."""
    channels = product.blocks.channels
    is_padded = channels is not product.channels and not (is_fixed(channels) and channels == product.channels)
    if not any(padding) and not is_padded and str(left.dtype) == product.left_dtype:
        return left
    *sizes, _ = map(plain, left.shape)
    unpadded = [0] * (len(sizes) - len(padding) // 2)
    before, after = unpadded + list(padding[: len(padding) // 2]), unpadded + list(padding[len(padding) // 2 :])

    def element(*index: Any) -> Any:
        place = [position - border for position, border in zip(index, before, strict=False)]
        inside = [tirx.all(position >= 0, position < size) for position, size in zip(place, sizes, strict=True)]
        channel = index[-1]
        if is_padded and product.groups == 1:
            inside.append(channel < product.channels)
        elif is_padded:
            inside.append(channel % channels < product.channels)
            channel = channel // channels * product.channels + channel % channels
        value = left(*place, channel)
        return _or_zero(inside, _bits(value) if product.depth > 1 else value.astype(product.left_dtype))

    shape = [*map(sum, zip(sizes, before, after, strict=True)), product.groups * channels]
    return te.compute(shape, element, name="staged")


def _bits(value: Any) -> Any:
    """A bfloat16 number as its 16 bits, because TVM would keep a stage of such numbers in FP32."""
    return tirx.reinterpret("uint16", value) if str(value.ty) == "bfloat16" else value


def _word(halves: Sequence[Any]) -> Any:
    """Joins 16-bit parts into one integer, the first lowest. LLVM reads neighbouring parts with a single load."""
    dtype = f"uint{16 * len(halves)}"
    word = halves[0].astype(dtype)
    for number, half in enumerate(halves[1:], 1):
        word |= half.astype(dtype) << tirx.const(16 * number, dtype)
    return word


def _or_zero(conditions: Sequence[Any], value: Any) -> Any:
    return tirx.if_then_else(tirx.all(*conditions), value, tirx.const(0, str(value.ty)))


def _clamped(index: Any, size: Size, step: int) -> Any:
    """The last tile may hang over the edge. It repeats the last row or column there, and those sums are dropped."""
    return tirx.min(index, size - 1) if not is_fixed(size) or size % step else index


def _broadcast(index: Index, sizes: Sequence[Any]) -> list[Any]:
    pairs = zip(index[len(index) - len(sizes) :], sizes, strict=True)
    return [0 if is_fixed(size) and int(size) == 1 else position for position, size in pairs]


def _reduction_axes(extents: Sequence[Size]) -> list[Any]:
    return [te.reduce_axis((0, extent), name=f"k{number}") for number, extent in enumerate(extents)]
