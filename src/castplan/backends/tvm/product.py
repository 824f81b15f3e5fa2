"""One convolution or matmul on one CPU: its inner loop, its tile and its blocks."""

from dataclasses import dataclass
from functools import cached_property

from castplan.backends.tvm.cpus import Cpu, Loop
from castplan.backends.tvm.sizes import Size, ceil_div, is_fixed
from castplan.backends.tvm.tiling import Blocks, Tile, best_tile, blocks_of

_ANY_LENGTH = 1680 * 16  # Every tile divides it, so the one that is chosen is best for long inputs.
_SHORT_LENGTH = 16  # The last tile's spare part is wasted, and on x86 a small tile is about as fast as a large one.
_DEPTHS = {Loop.PAIRS: 2, Loop.BFMMLA: 4}


@dataclass(frozen=True, eq=False)
class Product:
    """`[*batch, rows, groups * columns]` sums of `window * channels` terms each."""

    cpu: Cpu
    operand_dtype: str
    sum_dtype: str
    shape: tuple[Size, ...]
    channels: Size
    window: tuple[int, ...] = ()
    groups: int = 1
    usual_rows: int | None = None  # What a free number of rows is tiled for, if that is known.

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.channels == 1

    @cached_property
    def loop(self) -> Loop:
        if self.sum_dtype == "float16":
            return Loop.FMLA
        loop = self.cpu.loop_for(self.operand_dtype)
        if loop in _DEPTHS and self.groups > 1:
            return Loop.WIDENED
        return Loop.PAIRS if loop is Loop.BFMMLA and is_fixed(self.shape[-2]) and self.shape[-2] == 1 else loop

    @property
    def depth(self) -> int:
        """How many terms of a sum one instruction takes."""
        return _DEPTHS.get(self.loop, 1)

    @property
    def rows_at_once(self) -> int:
        return 2 if self.loop is Loop.BFMMLA else 1

    @property
    def lanes(self) -> int:
        """How many sums one step of the loop takes. For `fmlal`, eight factors feed two registers."""
        return 8 if self.loop is Loop.FMLAL else self.cpu.vector_bits // int(self.sum_dtype.removeprefix("float"))

    @cached_property
    def blocks(self) -> Blocks:
        if self.loop is Loop.FMLA:
            return blocks_of(self.window, self.channels)
        if self.depth == 1:
            return Blocks((), (*self.window, 1, self.channels), self.channels)
        steps = ceil_div(self.channels, self.depth)
        return Blocks((), (*self.window, 1, steps), steps * self.depth)

    @cached_property
    def tile(self) -> Tile:
        length = _ANY_LENGTH if self.cpu.is_arm else _SHORT_LENGTH
        rows = self.shape[-2] if is_fixed(self.shape[-2]) else self.usual_rows or length
        columns = self.shape[-1] if is_fixed(self.shape[-1]) else length
        columns = columns if self.is_depthwise else columns // self.groups
        registers, lanes = self.cpu.vector_registers, self.lanes
        if self.loop is Loop.BFMMLA:  # Four columns take two registers.
            pairs = best_tile(ceil_div(rows, 2), ceil_div(columns, 4) * 4, 4, registers, width=2)
            return Tile(pairs.rows * 2, pairs.columns)
        if self.loop is Loop.PAIRS:
            return best_tile(rows, ceil_div(columns, lanes) * lanes, lanes, registers, holds_rows=self.cpu.is_arm)
        if self.loop is Loop.FMLAL:
            tile = best_tile(rows, columns, lanes, registers * 3 // 5, not self.is_depthwise)
        else:
            tile = best_tile(rows, columns, lanes, registers, not self.is_depthwise, holds_rows=self.cpu.is_arm)
        if self.groups == 1:
            return tile
        return Tile(tile.rows, max(width for width in range(1, tile.columns + 1) if columns % width == 0))

    @property
    def left_dtype(self) -> str:
        """An operand that the loop cannot take is widened once, ahead of the many times that it is read."""
        return self.sum_dtype if self.loop is Loop.WIDENED else self.operand_dtype
