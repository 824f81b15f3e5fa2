"""From a plan to a graph with its weights: rewrite, fold constants, pack."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx

from castplan.base.errors import CastplanError
from castplan.fx import batch_norm, nodes
from castplan.fx.clean import Cleaned
from castplan.fx.constants import Folder, Stored
from castplan.fx.describe import Index
from castplan.fx.rewrite import Rewriter
from castplan.kernels import packed, prepacked
from castplan.planning.graph import Graph
from castplan.planning.plan import PREPACKED, Plan
from castplan.torchlib.weights import Copies, Weight, memory_of

# How much constant folding may add to the weights. A generic result is for shipping, a native one for speed.
_FOLDING_GROWTH = {"generic": 0.002, "native": 0.1}

Pack = tuple[str, packed.PackedWeight]


@dataclass(frozen=True)
class Lowered:
    """The graph takes the weights, then the packs, then the inputs."""

    graph: fx.Graph
    weights: list[Stored]
    packs: list[Pack]
    input_dtypes: list[torch.dtype | None]  # None unless the input is an FP32 tensor in the original

    @property
    def weight_bytes(self) -> int:
        return unique_bytes(self.weights) + sum(pack.nbytes for _, pack in self.packs)

    @property
    def contents(self) -> list[Hashable]:
        """For each placeholder, a key that is equal across plans only if what it holds is."""
        weights = ((weight.recipe or weight.names, dtype) for weight, dtype in self.weights)
        return [*weights, *(("pack", id(pack)) for _, pack in self.packs), *enumerate(self.input_dtypes)]


class Lowering:
    """Keeps its packs and the last plan's low copies, since the next trial will want most of them again."""

    def __init__(self, cleaned: Cleaned, graph: Graph, index: Index, device: torch.device) -> None:
        self._cleaned, self._graph, self._index, self._device = cleaned, graph, index, device
        self._low_copies = Copies()
        self._folder = Folder(device, self.tensor)
        self._packs: dict[Hashable, Pack] = {}

    @cached_property
    def packable(self) -> Mapping[int, packed.Packable]:
        return packed.find_packable(self._cleaned, self._index) if packed.is_available(self._device) else {}

    @cached_property
    def prepackable(self) -> set[int]:
        return prepacked.find_prepackable(self._cleaned, self._index, self.packable, self._device)

    def lower(self, plan: Plan) -> Lowered:
        rewritten = Rewriter(self._cleaned, self._graph, self._index, self.packable, self._foldable, plan).rewrite()
        graph = rewritten.graph
        weights = self._folder.fold(graph, rewritten.weights, _FOLDING_GROWTH[plan.policy.target])
        self._low_copies.keep_only((weight.tensor, dtype) for weight, dtype in weights.values())
        packs = [self.pack(packing) for packing in rewritten.packings]
        if ops := {op for op, decision in enumerate(plan.ops) if decision.kernel == PREPACKED}:
            for op in sorted(ops - self.prepackable):
                raise CastplanError(
                    f"The plan gives {self._graph.ops[op]} prepacked weights, which need a 2-D convolution or a linear "
                    'layer on a CPU with oneDNN. Convert without the plan on this device, or use target="generic".'
                )
            sums = prepacked.same_shape_sums(self._cleaned, self._index)
            packs += prepacked.use_prepacked(graph, ops, sums, partial(self._prepack, weights))
            outputs: Any = self._cleaned.graph.output_node().args[0]
            prepacked.keep_output_layouts(graph, list(map(nodes.example_of, outputs)))
        stored = [weights[node] for node in graph.find_nodes(op="placeholder") if node in weights]
        return Lowered(graph, stored, packs, rewritten.input_dtypes)

    def tensor(self, weight: Weight, dtype: torch.dtype) -> torch.Tensor:
        """It may share memory with the original, so it must not be written."""
        return weight.tensor.detach() if dtype == weight.tensor.dtype else self._low_copies.get(weight.tensor, dtype)

    def own_weights(self, lowered: Lowered) -> list[Weight]:
        """These share no memory with the original."""
        copies = Copies()
        return [
            replace(
                weight,
                tensor=copies.get(weight.tensor, dtype)
                if dtype == weight.tensor.dtype and not weight.recipe
                else self.tensor(weight, dtype),
            )
            for weight, dtype in lowered.weights
        ]

    def pack(self, packing: packed.Packing) -> Pack:
        if packing not in self._packs:
            name = self._cleaned.weights[nodes.base_of(packing.matrix)].names[0]
            self._packs[packing] = name, packed.PackedWeight(*packed.operands_of(packing, self._cleaned.weights))
        return self._packs[packing]

    @cached_property
    def _foldable(self) -> list[batch_norm.Foldable]:
        return batch_norm.find_foldable(self._cleaned)

    def _prepack(self, weights: Mapping[fx.Node, Stored], node: fx.Node, is_transposed: bool, geometry: Any) -> Any:
        leaves: list[Stored] = []

        def expression(node: fx.Node) -> Any:
            if node in weights:
                leaves.append(weights[node])
                return weights[node][0].recipe or weights[node][0].names, weights[node][1]
            return node.target, fx.map_arg((node.args, node.kwargs), expression)

        def value(node: Any) -> Any:
            if node in weights:
                return self.tensor(*weights[node])
            args, kwargs = nodes.map_arguments(node, lambda source, _: value(source))
            return node.target(*args, **kwargs)

        key = repr((expression(node), is_transposed, geometry))
        if key not in self._packs:
            try:
                weight = prepacked.PrepackedWeight(value(node).t() if is_transposed else value(node), geometry)
            except RuntimeError as error:
                raise CastplanError(
                    f"This CPU has no prepacked {value(node).dtype} kernels. Convert without the plan on this device."
                ) from error
            self._packs[key] = leaves[0][0].names[0], weight
        return self._packs[key]


def named(packs: list[Pack]) -> list[Pack]:
    return [(f"{name}_packed{number}", pack) for number, (name, pack) in enumerate(packs)]


def unique_bytes(weights: list[Stored]) -> int:
    sizes = {(memory_of(weight.tensor), dtype): weight.tensor.numel() * dtype.itemsize for weight, dtype in weights}
    return sum(sizes.values())
