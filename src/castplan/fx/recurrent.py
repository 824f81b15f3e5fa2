"""Finds a graph's RNNs, so that their weights can be kept in the one block of memory that cuDNN wants."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from castplan.fx import nodes
from castplan.process.recurrent import MODES, flatten, layout_of


def flatten_recurrent_weights(graph: fx.Graph, weights: Sequence[torch.Tensor]) -> None:
    """`weights` are what the graph's first placeholders take."""
    for own, layout in recurrent_layers(graph, weights):
        flatten(own, layout)


def recurrent_layers(graph: fx.Graph, weights: Sequence[torch.Tensor]) -> Iterator[tuple[list[Any], tuple[Any, ...]]]:
    """Each RNN that reads its weights as they are stored, with the sizes that its module would give cuDNN."""
    stored = dict(zip(graph.find_nodes(op="placeholder"), weights, strict=False))
    for node in graph.nodes:
        if (name := nodes.name_of(node)) not in MODES:
            continue
        given = nodes.arguments_of(node)
        if all(weight in stored for weight in given["params"]):
            own, batch_first = [stored[weight] for weight in given["params"]], given.get("batch_first", False)
            yield own, layout_of(name, own, given["num_layers"], batch_first, given["bidirectional"])
