"""How a product is cut up: its outputs into tiles that fit the registers, and its sums into blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# A longer block is faster, because it is moved to FP32 less often, and its error grows as the root of its length.
BLOCK_TERMS = 128
_FREE_BLOCK_TERMS = 16  # A sum of free length is padded to whole blocks, so they are short.
_SUMS_IN_FLIGHT = 8  # There are two multiply-add units, and each is four cycles deep.


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int


@dataclass(frozen=True)
class Blocks:
    """The loops of one sum, outermost first: those that go from block to block, and those inside a block."""

    outer: tuple[Any, ...]
    inner: tuple[Any, ...]
    channels: Any  # They are padded with zeros to a whole number of blocks.


def best_tile(
    rows: int,
    columns: int,
    lanes: int,
    registers: int,
    shares_rows: bool = True,
    width: int = 1,
    holds_rows: bool = True,
) -> Tile:
    """The tile that takes the fewest instructions. `shares_rows` is false if each column has its own left operand.

    `lanes` columns take `width` registers. `holds_rows` is false if the rows pass through one register in turn.
    """

    def instructions(shape: tuple[int, int]) -> float:
        height, vectors = shape
        tiles = math.ceil(rows / height) * math.ceil(columns / (vectors * lanes))
        loads = (vectors + height * (1 if shares_rows else vectors)) * width
        is_ragged = columns % (vectors * lanes) != 0  # If so, results are stored one by one.
        return tiles * (max(height * vectors * width, _SUMS_IN_FLIGHT) + loads) * (1.25 if is_ragged else 1)

    sides = range(1, 9)
    shapes = [(h, v) for h in sides for v in sides if (h * v + v) * width + (h if holds_rows else 1) < registers]
    height, vectors = min(shapes, key=instructions)
    return Tile(height, min(vectors * lanes, columns))


def terms_in_a_block(window: Sequence[int], channels: int, is_free: bool) -> tuple[int, int]:
    """For one call, the number of terms in each block, and the number of channels with their padding."""
    if is_free:
        return _FREE_BLOCK_TERMS, channels + -channels % _FREE_BLOCK_TERMS
    blocks = blocks_of(window, channels)
    return math.prod(blocks.inner), blocks.channels


def blocks_of(window: Sequence[int], channels: Any) -> Blocks:
    """A sum runs over a convolution's window, if it has one, and innermost over channels."""
    if not isinstance(channels, int):
        count = (channels - 1) // _FREE_BLOCK_TERMS + 1
        return Blocks((*window, count), (_FREE_BLOCK_TERMS,), count * _FREE_BLOCK_TERMS)
    count = math.ceil(channels / BLOCK_TERMS)
    length = math.ceil(channels / count)
    loops = (*window, count, length)
    first_inner = next(start for start in range(len(loops)) if math.prod(loops[start:]) <= BLOCK_TERMS)
    return Blocks(loops[:first_inner], loops[first_inner:], count * length)
