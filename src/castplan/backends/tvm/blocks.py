"""Decides which products may sum short blocks in float16, by running the program as `fmla` would."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from castplan.backends.tvm.flat import FlatProgram, flatten, run_node
from castplan.backends.tvm.tiling import terms_in_a_block
from castplan.backends.writing.job import Case
from castplan.base.errors import CastplanError
from castplan.base.log import caught
from castplan.core.ranges import HEADROOM
from castplan.fx import nodes
from castplan.fx.portable import Exportable
from castplan.inputs.samples import Batch
from castplan.metrics.outputs import Comparison, overall
from castplan.ops.casting import LOW, emulated
from castplan.ops.half_sums import patches, summed_in_order
from castplan.search.searching import fewest_exact

aten = torch.ops.aten

_PRODUCTS = (aten.convolution.default, aten.linear.default, aten.matmul.default, aten.mm.default, aten.bmm.default)
_LARGEST_SUM = torch.finfo(torch.float16).max / HEADROOM
_TRIALS = 24


@dataclass(frozen=True)
class Choice:
    in_blocks: tuple[fx.Node, ...] = ()
    overflowing: tuple[fx.Node, ...] = ()
    inexact: tuple[fx.Node, ...] = ()


@torch.no_grad()
def choose_blocks(program: FlatProgram, cases: Sequence[Case], limit: float) -> Choice:
    products = [node for node in program.ops if _is_product(node, torch.float16)]
    overflowing: set[fx.Node] = set()
    exact = []
    for case in cases:
        values = _emulate(program, case.batch, ())
        exact.append(_compared(program, case, values))
        overflowing |= {node for node in products if not _largest_sum(node, values) <= _LARGEST_SUM}
    safe, least_error = [node for node in products if node not in overflowing], overall(exact)

    def trial(pins: Collection[int]) -> float:
        in_blocks = {node for number, node in enumerate(safe) if number not in pins}
        error = overall([_compared(program, case, _emulate(program, case.batch, in_blocks)) for case in cases])
        return max(error - least_error, 0.0)

    # Blocks get half of the room that is left. The other half is for data that no sample resembles.
    room = max(limit - least_error, 0.0) / 2
    pins = {} if math.isinf(limit) else fewest_exact(list(map(_work_of, safe)), trial, room, _TRIALS)
    return Choice(
        tuple(node for number, node in enumerate(safe) if number not in pins),
        tuple(node for node in products if node in overflowing),
        tuple(safe[number] for number in pins),
    )


def as_library(source: Exportable) -> Callable[[Batch], list[Any]]:
    """Computes what the library does where no product sums in blocks."""
    programs: dict[Any, FlatProgram] = {}

    def run(batch: Batch) -> list[Any]:
        sizes = tuple(tensor.shape for tensor in batch.tensors())
        if None not in programs and sizes not in programs:
            try:
                programs[None] = flatten(source, batch, is_free=True)
            except CastplanError:
                caught("The sizes cannot stay free, so each sample gets a program of its own.")
                programs[sizes] = flatten(source, batch)
        program = programs.get(None) or programs[sizes]
        return list(fx.map_arg(list(program.outputs), _emulate(program, batch, ()).__getitem__))

    return run


def _is_product(node: fx.Node, *dtypes: torch.dtype) -> bool:
    return node.target in _PRODUCTS and nodes.example_of(node).dtype in dtypes


def _work_of(product: fx.Node) -> float:
    """The size of the second operand, which is the weight where there is one. A free size counts as 1."""
    sizes = nodes.example_of(product.all_input_nodes[:2][-1]).shape
    return math.prod(size for size in sizes if isinstance(size, int))


def _compared(program: FlatProgram, case: Case, values: dict[fx.Node, Any]) -> Comparison:
    return case.compare(fx.map_arg(list(program.outputs), values.__getitem__))


def _emulate(program: FlatProgram, batch: Batch, in_blocks: Collection[fx.Node]) -> dict[fx.Node, Any]:
    inputs = (tensor.cpu() for tensor in batch.tensors())
    values = {**program.constants, **dict(zip(program.inputs, inputs, strict=True))}
    for node in program.ops:
        if node in in_blocks:
            values[node] = _summed_in_blocks(node, values)
        elif _is_product(node, *LOW):
            values[node] = emulated(node.target, *fx.map_arg((node.args, node.kwargs), values.__getitem__))  # type: ignore[arg-type]
        else:
            values[node] = run_node(node, values)
    return values


def _summed_in_blocks(node: fx.Node, values: dict[fx.Node, Any]) -> torch.Tensor:
    total: Any = sum(summed_in_order(left, right).float() for left, right in _blocks(node, values))
    shapes_alone = {source: values[source].to("meta") for source in node.all_input_nodes}
    shape, bias = run_node(node, shapes_alone).shape, nodes.arguments_of(node).get("bias")
    if node.target is not aten.convolution.default:
        return total.half().reshape(shape) + (0 if bias is None else values[bias])
    channels_last = total.half().movedim(0, 1).reshape(shape[0], *shape[2:], shape[1])
    return (channels_last + (0 if bias is None else values[bias])).movedim(-1, 1).contiguous()


def _largest_sum(node: fx.Node, values: dict[fx.Node, Any]) -> float:
    """A bound on every float16 value on the way: the sums inside blocks, in any order, and the total before bias."""
    total: Any = 0.0
    peaks = []
    for left, right in _blocks(node, values):
        total = total + left.float() @ right.float()
        peaks.append((left.float().abs() @ right.float().abs()).max())
    return torch.stack([*peaks, total.abs().max()]).max().item()


def _blocks(node: fx.Node, values: dict[fx.Node, Any]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The op as a sum of matmuls, one for each block of terms that the kernel makes."""
    left, right = (values[operand] for operand in nodes.nodes_in(node.args[:2]))
    window = right.shape[2:] if node.target is aten.convolution.default else ()
    if window:
        left, right = patches(left, right, nodes.arguments_of(node))
    else:
        right = right.t() if node.target is aten.linear.default else right
        left, right = torch.atleast_2d(left), right.mT if right.dim() > 1 else right[None]

    is_free = not window and not isinstance(nodes.example_of(node.all_input_nodes[0]).shape[-1], int)
    length, channels = terms_in_a_block(window, left.shape[-1], is_free)
    left, right = (
        functional.pad(factor, (0, channels - factor.shape[-1])).flatten(-1 - len(window)) for factor in (left, right)
    )
    return zip(left.split(length, -1), right.mT.contiguous().split(length, -2), strict=True)
