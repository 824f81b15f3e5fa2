"""Finds the sums whose number of terms follows a size of the inputs.

TorchScript has no symbols for sizes, so each method is run with its inputs' axes made longer, one kind at a time.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from castplan.capture.torchscript import ir
from castplan.capture.torchscript._compat import Node
from castplan.capture.torchscript.frozen import Frozen
from castplan.capture.torchscript.running import Runnable
from castplan.core.graph import plain_name
from castplan.inputs.resizing import axis_groups, resized
from castplan.inputs.sizes import Sizes
from castplan.process._compat import pytree
from castplan.process.probing import probing
from castplan.programs.program import Inputs, OpFailure

_SUMS = ("sum", "nansum", "cumsum", "einsum")
_FIRST_FACTOR = {"mm": 0, "bmm": 0, "matmul": 0, "addmm": 1, "baddbmm": 1}  # Its position among the arguments.


def free_sums(frozen: Frozen, examples: Iterable[Inputs], device: torch.device) -> set[Node]:
    """`examples` has one call of each method."""
    terms: dict[Node, set[int]] = defaultdict(set)

    def note(node: Node, shown: tuple[Any, ...]) -> None:
        terms[node].add(_terms(plain_name(node.kind()), *shown))

    for method, *arguments in examples:
        source = frozen.graphs[method]
        if sums := [node for node in ir.nodes_of(source) if _may_be_free(node)]:
            graph, copies = ir.copy_of(source)
            probes, after = ir.Probes(graph), ir.successors(graph)
            for node in sums:
                probes.add(after[copies[node]], [copies[node].output(), *copies[node].inputs()], partial(note, node))
            run = Runnable(frozen, graph, probes, device)
            for variant in _with_longer_axes(arguments):
                with probing(device, "The model does not take these sizes.", OpFailure):
                    run([method, *variant])
    return {node for node, counts in terms.items() if len(counts) > 1}


def _may_be_free(node: Node) -> bool:
    name = plain_name(node.kind())
    if name in _FIRST_FACTOR:  # Against a weight the size is fixed.
        return all(factor.node().kind() != ir.CONSTANT for factor in list(node.inputs())[_FIRST_FACTOR[name] :][:2])
    return name in _SUMS and ir.is_tensor(node.output())


def _with_longer_axes(arguments: list[Any]) -> Iterator[list[Any]]:
    leaves, structure = pytree.tree_flatten(arguments)
    yield arguments
    for axes in axis_groups(Sizes(), leaves, every_axis=True):
        index, axis = axes[0]
        yield structure.unflatten(resized(leaves, axes, 2 * leaves[index].shape[axis]))


def _terms(name: str, result: torch.Tensor, *arguments: Any) -> int:
    """How many numbers are added up for an element of the result."""
    if name in _FIRST_FACTOR:
        return arguments[_FIRST_FACTOR[name]].shape[-1]
    if name == "cumsum":
        return arguments[0].shape[arguments[1]] if arguments[0].dim() else 1
    if name != "einsum":
        return arguments[0].numel() // max(result.numel(), 1)
    operands, arrow, kept = arguments[0].replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for letters, tensor in zip(operands.split(","), arguments[1], strict=True):
        before, _, behind = letters.partition("...")
        sizes |= zip(before, tensor.shape, strict=False)
        sizes |= zip(reversed(behind), reversed(tensor.shape), strict=False)
    summed = (letter for letter in sizes if (letter not in kept if arrow else operands.count(letter) > 1))
    return math.prod(map(sizes.__getitem__, summed))
