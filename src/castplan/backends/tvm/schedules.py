"""Loop orders for fused kernels: tiled in registers, vectorised and parallel."""

import math
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from castplan.backends.tvm.cpus import Cpu
from castplan.backends.tvm.kernels import BLOCK_SUMS, TILE_SUMS
from castplan.backends.tvm.sizes import is_fixed
from castplan.base.log import caught

_UNROLLED_TERMS = 4  # On ARM a tile has enough work for each term, and unrolling it spills registers.
_ON_THREADS = "castplan_on_threads"
_A_FREE_SIZE = 64  # It stands for any free size where amounts of work are compared.
_WORTH_THREADS = 1 << 14  # With fewer elements, waking the threads takes longer than the loop.


def scheduled(function: tirx.PrimFunc, cpu: Cpu) -> tirx.PrimFunc:
    if not isinstance(function.body, s_tir.SBlockRealize) or function.body.block.name_hint != "root":
        return function  # It is a single statement, such as a call into the runtime.
    schedule = s_tir.Schedule(function)
    stages = schedule.get_child_blocks(schedule.get_sblock("root"))
    if not all(_is_loop_nest(schedule, stage) for stage in stages):
        return function  # An op such as a scatter brings its own loops.

    names = [schedule.get(stage).name_hint for stage in stages]
    if TILE_SUMS in names:
        first = names.index(BLOCK_SUMS if BLOCK_SUMS in names else TILE_SUMS)
        stages, product = stages[:first], stages[first:]
        _tile_product(schedule, product, 1 if cpu.is_arm else _UNROLLED_TERMS)
    else:
        stages = [stage for stage in stages if not _inlined(schedule, stage)]
    for stage in stages:
        _spread(schedule, stage, cpu)
    function = schedule.mod["main"]
    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, _on_threads)))


def _tile_product(schedule: s_tir.Schedule, stages: list[Any], unrolled: int) -> None:
    """Each tile is summed in registers, and goes through the bias, casts and activation on its way to memory."""
    block_sums = stages.pop(0) if schedule.get(stages[0]).name_hint == BLOCK_SUMS else None
    tile_sums, *epilogue, output = stages
    for stage in epilogue:
        schedule.compute_inline(stage)

    height, width, lanes = (int(schedule.get(tile_sums).annotations[name]) for name in ("rows", "columns", "lanes"))
    left, *_, right = (read.source for read in schedule.get(block_sums or tile_sums).reads)
    *batch, rows, columns = schedule.get_loops(output)
    bands, row = schedule.split(rows, [None, height])
    panels, lane = schedule.split(columns, [None, width])
    # The larger operand is read once, and the smaller one over and over from the cache.
    order = [*batch, bands, panels] if _size(left) >= _size(right) else [panels, *batch, bands]
    schedule.reorder(*order, row, lane)
    schedule.vectorize(lane)
    schedule.compute_at(tile_sums, order[-1], preserve_unit_loops=True)

    terms = _sum_in_registers(schedule, tile_sums, lanes)
    if block_sums:
        schedule.compute_at(block_sums, terms[-1], preserve_unit_loops=True)
        inner_terms = _sum_in_registers(schedule, block_sums, lanes)
    schedule.decompose_reduction(tile_sums, terms[0])
    if block_sums:
        schedule.decompose_reduction(block_sums, inner_terms[0])
        terms = inner_terms
    if (step := _largest_divisor(schedule.get(terms[-1]).extent, unrolled)) > 1:
        schedule.unroll(schedule.split(terms[-1], [None, step])[1])
    schedule.annotate(schedule.fuse(*order), _ON_THREADS, 1)


def _sum_in_registers(schedule: s_tir.Schedule, stage: Any, lanes: int) -> list[Any]:
    """Moves the loops over a tile innermost and dissolves them. Returns the loops over terms."""
    count = sum(_is_reduction(axis) for axis in schedule.get(stage).iter_vars)
    row, lane, *terms = schedule.get_loops(stage)[-count - 2 :]
    schedule.reorder(*terms, row, lane)
    schedule.unroll(row)
    if _extent(schedule, lane) % lanes == 0:  # LLVM keeps a vector in memory if its length is no power of two.
        register, lane = schedule.split(lane, [None, lanes])
        schedule.unroll(register)
    schedule.vectorize(lane)
    return terms


def _inlined(schedule: s_tir.Schedule, stage: Any) -> bool:
    """Inlines an elementwise stage, unless that would compute its elements more than once."""
    consumers = schedule.get_consumers(stage)
    block = schedule.get(stage)
    outputs = schedule.mod["main"].params
    if not consumers or block.init is not None or any(block.writes[0].source.same_as(output) for output in outputs):
        return False
    if any(schedule.get(consumer).init is not None for consumer in consumers) and len(consumers) > 1:
        return False
    try:
        schedule.compute_inline(stage)
    except s_tir.ScheduleError:
        caught("A stage cannot be inlined, so it keeps its own loop")
        return False
    return True


def _spread(schedule: s_tir.Schedule, stage: Any, cpu: Cpu) -> None:
    """Schedules a stage that is not a product, with threads over its outer axes and vectors along its last."""
    block, loops = schedule.get(stage), schedule.get_loops(stage)
    count = sum(not _is_reduction(axis) for axis in block.iter_vars)
    places, terms = loops[:count], loops[count:]
    if not places:
        return
    work = math.prod(_extent(schedule, loop) for loop in loops)
    is_float = all("float" in str(region.source.dtype) for region in (*block.reads, *block.writes))
    extent = schedule.get(places[-1]).extent
    if is_float and len(block.writes) == 1 and (lanes := _largest_divisor(extent, cpu.vector_bits // 8)) > 1:
        places[-1], lane = schedule.split(places[-1], [None, lanes])
        schedule.reorder(*terms, lane)
        schedule.vectorize(lane)
    if terms and len(block.writes) == 1:
        schedule.decompose_reduction(stage, terms[0])
    if work >= _WORTH_THREADS:
        # Fusing the last axis too would cost a division for every vector.
        outer = places[:-1] if math.prod(_extent(schedule, loop) for loop in places[:-1]) > 1 else places
        schedule.annotate(schedule.fuse(*outer), _ON_THREADS, 1)


def _on_threads(loop: tirx.For) -> tirx.For:
    """Each step of a marked loop writes its own results. TVM cannot prove that of a fused loop over free sizes."""
    if _ON_THREADS not in loop.annotations:
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.PARALLEL, loop.body)


def _is_loop_nest(schedule: s_tir.Schedule, stage: Any) -> bool:
    """Whether it has the loops that a tensor expression gives: one for each axis, with reductions innermost."""
    axes = schedule.get(stage).iter_vars
    kinds = [int(axis.iter_type) for axis in axes]
    is_plain = set(kinds) <= {tirx.IterVar.DataPar, tirx.IterVar.CommReduce} and kinds == sorted(kinds)
    return is_plain and len(axes) == len(schedule.get_loops(stage)) and not schedule.get_child_blocks(stage)


def _is_reduction(axis: tirx.IterVar) -> bool:
    return bool(axis.iter_type == tirx.IterVar.CommReduce)


def _extent(schedule: s_tir.Schedule, loop: Any) -> int:
    return _usual(schedule.get(loop).extent)


def _size(buffer: Any) -> int:
    return math.prod(map(_usual, buffer.shape))


def _usual(size: Any) -> int:
    return int(size) if is_fixed(size) else _A_FREE_SIZE


def _largest_divisor(size: Any, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if int(size) % divisor == 0) if is_fixed(size) else 1
