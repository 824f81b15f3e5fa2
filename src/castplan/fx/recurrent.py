"""cuDNN wants an RNN's weights in one block of memory. Otherwise it warns, and copies them there on every call."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from castplan.fx import nodes
from castplan.process._compat import flatten_for_cudnn

_MODES = {"aten::lstm": "LSTM", "aten::gru": "GRU", "aten::rnn_tanh": "RNN_TANH", "aten::rnn_relu": "RNN_RELU"}


def flatten_recurrent_weights(graph: fx.Graph, weights: Sequence[torch.Tensor]) -> None:
    """`weights` are what the graph's first placeholders take."""
    for own, layout in recurrent_layers(graph, weights):
        is_flat = len({each.untyped_storage().data_ptr() for each in own}) == 1
        if not is_flat and all(map(torch.backends.cudnn.is_acceptable, own)) and len(set(own)) == len(own):
            flatten_for_cudnn(own, *layout)


def recurrent_layers(graph: fx.Graph, weights: Sequence[torch.Tensor]) -> Iterator[tuple[list[Any], tuple[Any, ...]]]:
    """Each RNN that reads its weights as they are stored, with the sizes that its module would give cuDNN."""
    stored = dict(zip(graph.find_nodes(op="placeholder"), weights, strict=False))
    for node in graph.nodes:
        if (mode := _MODES.get(nodes.name_of(node))) is None:
            continue
        given = nodes.arguments_of(node)
        if all(each in stored for each in given["params"]):
            own, directions = [stored[each] for each in given["params"]], 1 + given["bidirectional"]
            hidden = len(own[0]) // {"LSTM": 4, "GRU": 3}.get(mode, 1)
            projected = own[1].shape[1] if own[1].shape[1] != hidden else 0
            each_layer = len(own) // (given["num_layers"] * directions)
            sizes = each_layer, own[0].shape[1], mode, hidden, projected, given["num_layers"]
            yield own, (*sizes, given.get("batch_first", False), given["bidirectional"])
