"""Makes low attention in a rewritten graph treat each row of an additive mask as FP32 does."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import fx

from castplan.core.edits import Edits
from castplan.fx import nodes
from castplan.fx.clean import remove_dead_code
from castplan.fx.simplify import simplify
from castplan.ops.casting import levelled

aten = torch.ops.aten


def level_masks(graph: fx.Graph, edits: Edits, weights: Collection[fx.Node] = ()) -> None:
    """A mask that is made of weights alone is left as it is, since every sample shows all its rows."""
    for node in graph.find_nodes(op="get_attr"):
        if inner := nodes.subgraph_of(node):
            level_masks(inner, edits)
    attentions = graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
    planned = (node for node in attentions if nodes.OP in node.meta)
    reads = {node: read for node in planned for read in edits.reads[node.meta[nodes.OP]] if read.saturates}
    if not reads:
        return
    varying: set[fx.Node] = set()
    for node in graph.nodes:
        is_given = node.op == "placeholder" and (node not in weights or node.meta.get(nodes.CHANGES))
        if is_given or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)

    def emit(operator: Any, *arguments: Any) -> fx.Node:
        return graph.call_function(operator, arguments)

    for node, read in reads.items():
        given = nodes.arguments_of(node)
        if given["attn_mask"] in varying:
            with graph.inserting_before(node):
                query, mask = levelled(emit, given["query"], _before_its_cast(given["attn_mask"]), read.dtype)
            new = {"query": query, "attn_mask": mask}
            node.args, node.kwargs = nodes.map_arguments(node, partial(_replaced, new))
    simplify(graph)
    remove_dead_code(graph)


def _replaced(new: Mapping[str, fx.Node], old: fx.Node, argument: str) -> fx.Node:
    return new.get(argument, old)


def _before_its_cast(mask: fx.Node) -> fx.Node:
    """Undoes `read_as`, which ends by filling in the places where the mask is -inf."""
    places: Any = mask.args[1] if mask.target is aten.masked_fill.Scalar and nodes.OP not in mask.meta else None
    return mask if places is None else places.args[0]
