"""Rotary embeddings whose frequencies depend on the length of the text."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch


class _Rope(NamedTuple):
    module: Any
    kind: str
    layer_type: str | None  # One module may hold the frequencies of several types of layer.


def switches_of(model: Any) -> list[int]:
    """The lengths past which long rope takes other frequencies for all positions, so that earlier keys are stale."""
    lengths = set()
    for module, kind, layer_type in _ropes(model):
        if kind == "longrope":
            parameters = module.config.rope_parameters
            lengths.add((parameters[layer_type] if layer_type else parameters)["original_max_position_embeddings"])
    return sorted(lengths)


def follows_the_length(model: Any) -> bool:
    return any(rope.kind == "longrope" or "dynamic" in rope.kind for rope in _ropes(model))


def with_stale_cache_refused(model: Any, tokens: torch.Tensor, positions: torch.Tensor, past: torch.Tensor) -> Any:
    """The tokens, which are outside every table if this step crosses a switch with a cache.

    A guard on sizes says the same in words, but it cannot see that every row of a batch has padding.
    """
    for switch in switches_of(model):
        has_past = past.new_ones(past.shape[2], dtype=torch.long).sum() > 0
        crosses = (positions[:, 0].max() <= switch) & (positions.max() >= switch)
        tokens = tokens.masked_fill(has_past & crosses, torch.iinfo(torch.int32).max - 1)
    return tokens


@contextmanager
def without_branches(model: Any, positions: torch.Tensor) -> Iterator[None]:
    """Dynamic rope remembers the longest text so far. In a generation that is the present one."""
    with ExitStack() as stack:
        for module, kind, layer_type in _ropes(model):
            if "dynamic" in kind:
                from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

                prefix, length = f"{layer_type}_" if layer_type else "", positions.max() + 1
                scaled, _ = ROPE_INIT_FUNCTIONS[kind](
                    module.config, positions.device, seq_len=length, layer_type=layer_type
                )
                original = getattr(module, f"{prefix}original_inv_freq")
                frequencies = torch.where(length > module.original_max_seq_len, scaled, original)
                fixed = module.rope_type | {layer_type: "default"} if layer_type else "default"
                stack.enter_context(_shadowed(module, {f"{prefix}inv_freq": frequencies, "rope_type": fixed}))
        yield


@contextmanager
def _shadowed(module: Any, values: dict[str, Any]) -> Iterator[None]:
    """It goes around `setattr`, which export would record as a write to a buffer."""
    before = {name: vars(module)[name] for name in values if name in vars(module)}
    vars(module).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(module)[name]
        vars(module).update(before)


def _ropes(model: Any) -> list[_Rope]:
    found = []
    for module in model.modules():
        kinds = vars(module).get("rope_type")
        if isinstance(kinds, str):
            found.append(_Rope(module, kinds, None))
        elif isinstance(kinds, dict):
            found += [_Rope(module, kind, layer_type) for layer_type, kind in kinds.items()]
    return found
