"""Carries a graph's kernel calls through `torch.export`, which cannot trace prepared weights.

Each call is swapped for a stand-in that only knows the shape of its result, and is swapped back afterwards.
"""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional

from castplan.fx import nodes
from castplan.fx.module import new_module, parts_of
from castplan.fx.portable import Exportable
from castplan.kernels.registry import PreparedWeight

STAND_IN = "castplan::kernel_call"


class KernelCall(NamedTuple):
    node: fx.Node  # It is in the converted module's own graph.
    prepared: fx.Node  # The one of its operands that is the prepared weight.
    position: int  # The place of that weight among the module's prepared ones.

    @property
    def operands(self) -> list[fx.Node]:
        """The activation comes first."""
        return [operand for operand in self.node.all_input_nodes if operand is not self.prepared]


class StandIns:
    """`source` has no prepared weights, so it can be exported. It cannot be run."""

    def __init__(self, converted: Exportable) -> None:
        parts = parts_of(converted.module)
        self.weights: list[Any] = [pack for _, pack in parts.packs]
        placeholders = parts.code.graph.find_nodes(op="placeholder")[len(parts.weights) :][: len(parts.packs)]
        self._calls = [
            KernelCall(user, placeholder, position)
            for position, placeholder in enumerate(placeholders)
            for user in placeholder.users
        ]
        if self._calls:
            code = fx.GraphModule(parts.code, self._swapped(parts.code.graph, placeholders))
            converted = replace(converted, module=new_module(*parts._replace(code=code, packs=())))
        self.source = converted

    def swap_back(self, graph: fx.Graph) -> None:
        """The exported graph gets the real calls, and takes the prepared weights before everything else."""
        with graph.inserting_before(next(iter(graph.nodes))):
            prepared = [graph.placeholder(f"prepared_{position}") for position in range(len(self.weights))]
        for node in graph.nodes:
            if nodes.name_of(node) == STAND_IN:
                arguments: Any = node.args
                call = self._calls[arguments[0]]
                operands = dict(zip(call.operands, arguments[1], strict=True))
                operands[call.prepared] = prepared[call.position]
                node.target = call.node.target
                node.args, node.kwargs = fx.map_arg((call.node.args, call.node.kwargs), operands.__getitem__)

    def _swapped(self, original: fx.Graph, placeholders: list[fx.Node]) -> fx.Graph:
        graph = copy.deepcopy(original)
        copies = dict(zip(original.nodes, graph.nodes, strict=True))
        for number, call in enumerate(self._calls):
            weight: PreparedWeight = self.weights[call.position]
            node, operands = copies[call.node], [copies[operand] for operand in call.operands]
            node.target, node.kwargs = torch.ops.castplan.kernel_call.default, {}
            node.args = (number, operands, list(weight.shape), *weight.geometry)
        for placeholder in placeholders:
            graph.erase_node(copies[placeholder])
        # Export drops this method where the stand-in's result is contiguous, although the kernel's may not be.
        for node in list(graph.nodes):
            if node.op == "call_method" and node.target == "contiguous":
                with graph.inserting_before(node):
                    operator = graph.call_function(torch.ops.aten.contiguous.default, node.args, node.kwargs)
                node.replace_all_uses_with(operator)
                graph.erase_node(node)
        return graph


def _result_like(number: int, operands: list[torch.Tensor], shape: list[int], *geometry: Any) -> torch.Tensor:
    activation, weight = operands[0], operands[0].new_empty(shape)
    if weight.dim() == 2:
        dtype = activation.dtype if activation.is_floating_point() else torch.float32
        return activation.new_empty((*activation.shape[:-1], shape[0]), dtype=dtype)
    padding, stride, dilation, groups = (*geometry, 1)[:4]  # The dispatcher leaves out an argument at its default.
    return activation.new_empty(functional.conv2d(activation, weight, None, stride, padding, dilation, groups).shape)


torch.library.define(
    STAND_IN,
    "(int number, Tensor[] operands, int[] shape, int[] padding=[], int[] stride=[], int[] dilation=[], int groups=1)"
    " -> Tensor",
)
torch.library.register_fake(STAND_IN, _result_like)
