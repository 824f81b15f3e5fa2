"""Packed sequences for the interpreter, as padded ones, since an exported graph cannot follow their sizes.

A packed tensor here has a row for every step of every sequence, with zeros for padding. What torch calls its batch
sizes are `Lengths`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

_SHUT = 1e4  # It saturates a gate, and fits float16.


class Lengths:
    def __init__(self, lengths: Tensor, steps: Any) -> None:
        self.lengths, self.steps, self.rows = lengths, steps, lengths.shape[0]

    def longest(self) -> Any:
        longest = self.lengths.max().item()
        torch._check(longest >= 1)
        torch._check(longest <= self.steps)
        return longest

    def is_real(self, device: torch.device) -> Tensor:
        """A mask of what is not padding, by step and row, with an axis for the features."""
        return (torch.arange(self.steps, device=device)[:, None] < self.lengths.to(device))[..., None]

    def by_step(self, data: Tensor) -> Tensor:
        return data.reshape(self.steps, self.rows, *data.shape[1:])


def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Lengths]:
    x = x.transpose(0, 1) if batch_first else x
    return x.flatten(0, 1), Lengths(lengths, x.shape[0])


def pad(data: Tensor, packing: Lengths, batch_first: bool, value: float, total: Any) -> tuple[Tensor, Tensor]:
    x = packing.by_step(data)
    is_real = packing.is_real(x.device).reshape(*x.shape[:2], *[1] * (x.dim() - 2))
    places = torch.arange(total, device=x.device)
    # Steps past the input's own are padding too.
    kept = is_real[places.clamp(max=packing.steps - 1)] & (places < packing.steps).reshape(-1, *[1] * (x.dim() - 1))
    x = torch.where(kept, x[places.clamp(max=packing.steps - 1)], value)
    return x.transpose(0, 1) if batch_first else x, packing.lengths


def recur(
    operator: Any,
    data: Tensor,
    packing: Lengths,
    state: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    is_bidirectional: bool,
) -> tuple[Tensor, ...]:
    """Runs an RNN one layer and one direction at a time. The backward one runs forward over reversed sequences."""
    directions, x, ends = 1 + is_bidirectional, packing.by_step(data), []
    is_real, lengths = packing.is_real(x.device), packing.lengths.to(x.device)
    rows, steps = torch.arange(packing.rows, device=x.device), torch.arange(packing.steps, device=x.device)[:, None]
    backwards = torch.where(is_real[..., 0], lengths - 1 - steps, steps)
    count = len(weights) // (layers * directions)
    for layer in range(layers):
        results = []
        for direction in range(directions):
            number = layer * directions + direction
            own = list(weights[number * count :][:count])
            given = torch.where(is_real, x[backwards, rows] if direction else x, 0)
            if operator is torch.lstm:
                given, own[0] = torch.cat([given, (~is_real).to(x.dtype)], -1), _with_padding_feature(own[0])
            start = (
                [part[number : number + 1] for part in state] if operator is torch.lstm else state[number : number + 1]
            )
            output, _, *memory = operator(given, start, own, has_biases, 1, 0.0, False, False, False)
            ends.append((output[lengths - 1, rows][None], *memory))
            results.append(output[backwards, rows] if direction else output)
        x = torch.cat(results, -1)
    return x.flatten(0, 1), *map(torch.cat, zip(*ends, strict=True))


def _with_padding_feature(weight: Tensor) -> Tensor:
    """Padding shuts the input gate and opens the forget gate, so the memory stays as the last real step left it."""
    gates = torch.tensor([-_SHUT, _SHUT, 0, 0], dtype=weight.dtype, device=weight.device)
    return torch.cat([weight, gates[:, None].expand(4, weight.shape[0] // 4).reshape(-1, 1)], 1)


# For nodes that make `Lengths`, or are given one. Step 0 has every row, and the number of steps is the longest length.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "aten::_pack_padded_sequence": pack,
    "aten::_pad_packed_sequence": pad,
    **{f"aten::{name}": partial(recur, getattr(torch, name)) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
    "aten::select": lambda packing, axis, step: packing.rows if step == 0 else None,
    "aten::size": lambda packing, axis: packing.longest(),
    "prim::device": lambda packing: torch.device("cpu"),
}
