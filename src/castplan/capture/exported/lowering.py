"""From a plan's edits to a graph with its weights: rewrite, fold constants, and place the kernels."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import fx

from castplan.base.errors import CastplanError
from castplan.base.log import log
from castplan.capture.exported.masks import level_masks
from castplan.core.edits import Edits, keeps_own_weights
from castplan.core.graph import Graph
from castplan.core.plan import Plan
from castplan.core.precisions import PREPACKED_INT8
from castplan.fx import batch_norm, nodes
from castplan.fx.clean import Cleaned
from castplan.fx.constants import Folder, Stored
from castplan.fx.describe import Index
from castplan.fx.rewrite import Rewriter
from castplan.kernels.kernel import Kernel
from castplan.kernels.onednn_int8 import as_rows
from castplan.kernels.placing import (
    find_layers,
    keep_output_layouts,
    place_integer_kernels,
    place_kernels,
    same_shape_sums,
)
from castplan.kernels.registry import KERNELS, PreparedWeight
from castplan.ops.layers import Layer
from castplan.process.mapping import Mapper
from castplan.weights.store import Copies, Weight, memory_of


class Pack(NamedTuple):
    name: str  # The name of the weight that it was prepared from.
    recipe: str  # It is equal across plans only if the contents are.
    weight: PreparedWeight


@dataclass(frozen=True)
class Lowered:
    """The graph takes the weights, then the packs, then the inputs."""

    graph: fx.Graph
    weights: list[Stored]
    packs: list[Pack]
    input_dtypes: list[torch.dtype | None]  # Each is None unless the original's input is an FP32 tensor.

    @property
    def weight_bytes(self) -> int:
        return unique_bytes(self.weights) + sum(pack.weight.nbytes for pack in self.packs)

    @property
    def contents(self) -> list[Hashable]:
        """For each placeholder, a key that is equal across plans only if what it holds is."""
        weights = ((weight.recipe or weight.names, dtype) for weight, dtype in self.weights)
        return [*weights, *(pack.recipe for pack in self.packs), *enumerate(self.input_dtypes)]


class Lowering:
    """Keeps its packs and the last plan's low copies, since the next trial will want most of them again."""

    def __init__(self, cleaned: Cleaned, graph: Graph, index: Index, device: torch.device) -> None:
        self._cleaned, self._graph, self._index, self._device = cleaned, graph, index, device
        self._mapper = Mapper(sum(weight.tensor.numel() * 4 for weight in cleaned.weights.values()))
        self._low_copies = Copies(self._mapper)
        self._folder = Folder(device, self.tensor)
        self._packs: dict[str, Pack] = {}

    @cached_property
    def layers(self) -> Mapping[int, Layer]:
        return find_layers(self._cleaned, self._index)

    def lower(self, edits: Edits) -> Lowered:
        kernels = {
            op: self._kernel(edits.plan, op) for op, decision in enumerate(edits.plan.ops) if decision.kernel in KERNELS
        }
        rewritten = Rewriter(self._cleaned, self._graph, self._index, self._foldable, edits).rewrite()
        graph, packs = rewritten.graph, []
        level_masks(graph, edits, rewritten.weights)
        weights = self._folder.fold(graph, rewritten.weights, edits.plan.policy.goal.folding_growth)
        if kernels:
            sums = same_shape_sums(self._cleaned, self._index)
            in_floats = {op: kernel for op, kernel in kernels.items() if op not in edits.encoded}
            packs = place_kernels(graph, in_floats, sums, partial(self._pack, edits.plan, weights))
            packs += place_integer_kernels(graph, kernels.keys() - in_floats, weights, self._integer_pack)
            outputs: Any = self._cleaned.graph.output_node().args[0]
            keep_output_layouts(graph, list(map(nodes.example_of, outputs)))
        self._low_copies.keep_only((weight.tensor, dtype) for weight, dtype in weights.values())
        stored = [weights[node] for node in graph.find_nodes(op="placeholder") if node in weights]
        log.debug("Lowered to %d nodes, %d weights and %d prepared ones.", len(graph.nodes), len(stored), len(packs))
        return Lowered(graph, stored, packs, rewritten.input_dtypes)

    def tensor(self, weight: Weight, dtype: torch.dtype) -> torch.Tensor:
        """The weight in this dtype. It may share memory with the original, so it must not be written."""
        return weight.tensor.detach() if dtype == weight.tensor.dtype else self._low_copies.get(weight.tensor, dtype)

    def own_weights(self, lowered: Lowered) -> list[Weight]:
        """The weights for a module of its own, which share no memory with the original."""
        copies = Copies(self._mapper)

        def owned(weight: Weight, dtype: torch.dtype) -> torch.Tensor:
            is_original = dtype == weight.tensor.dtype and not weight.recipe
            return copies.get(weight.tensor, dtype) if is_original else self.tensor(weight, dtype)

        return [replace(weight, tensor=owned(weight, dtype)) for weight, dtype in lowered.weights]

    @cached_property
    def _foldable(self) -> list[batch_norm.Foldable]:
        return batch_norm.find_foldable(self._cleaned)

    def _kernel(self, plan: Plan, op: int) -> Kernel:
        kernel, precision = KERNELS[plan.ops[op].kernel], plan.ops[op].precision
        if op not in self.layers or not kernel.supports(self.layers[op].geometry, precision, self._device):
            raise CastplanError(
                f"The plan gives {self._graph.ops[op]} the {kernel.name} kernel in {precision.name}, which needs "
                f'{kernel.needs}. Convert without the plan on this device, or use target="generic".'
            )
        return kernel

    def _integer_pack(self, weight: Weight) -> Pack:
        name = weight.names[0]
        if name not in self._packs:
            self._packs[name] = Pack(name, name, PreparedWeight(PREPACKED_INT8, as_rows(weight.tensor), None, ()))
        return self._packs[name]

    def _pack(self, plan: Plan, weights: Mapping[fx.Node, Stored], op: int, layer: Layer) -> Pack:
        kernel = KERNELS[plan.ops[op].kernel]
        if keeps_own_weights(plan.ops[op]):
            originals = {node: (weight, weight.tensor.dtype) for node, weight in self._cleaned.weights.items()}
            layer, weights = self.layers[op], originals
        leaves: list[Weight] = []

        def expression(node: fx.Node) -> Any:
            if node in weights:
                leaves.append(weights[node][0])
                return leaves[-1].recipe or leaves[-1].names, weights[node][1]
            return node.target, fx.map_arg((node.args, node.kwargs), expression)

        def value(node: Any) -> Any:
            if node in weights:
                return self.tensor(*weights[node])
            args, kwargs = fx.map_arg((node.args, node.kwargs), value)
            return node.target(*args, **kwargs)

        operands = layer.weight, layer.bias if kernel.prepares_bias else None
        recipe = repr((kernel.name, fx.map_arg(operands, expression), layer.is_transposed, layer.geometry))
        if recipe not in self._packs:
            matrix, bias = fx.map_arg(operands, value)
            prepared = PreparedWeight(kernel.name, matrix.t() if layer.is_transposed else matrix, bias, layer.geometry)
            self._packs[recipe] = Pack(leaves[0].names[0], recipe, prepared)
        return self._packs[recipe]


def named(packs: list[Pack]) -> list[tuple[str, PreparedWeight]]:
    """Each pack with its path in the module. They are numbered kernel by kernel, as in users' stored state dicts."""
    numbers = {pack: number for number, pack in enumerate(sorted(packs, key=lambda pack: pack.weight.kernel))}
    return [(f"{pack.name}_packed{numbers[pack]}", pack.weight) for pack in packs]


def unique_bytes(weights: list[Stored]) -> int:
    sizes = {(memory_of(weight.tensor), dtype): weight.tensor.numel() * dtype.itemsize for weight, dtype in weights}
    return sum(sizes.values())
