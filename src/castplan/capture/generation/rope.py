"""Rotary embeddings whose frequencies depend on the length of the text."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from castplan.capture.versions import transformers_version

_TRACEABLE_LONG_ROPE = (5, 21)  # Before this transformers, it branches on the length. Python 3.10 has no newer one.


class _Rope(NamedTuple):
    module: Any
    kind: str
    layer_type: str | None  # One module may hold the frequencies of several types of layer.


def switches_of(model: Any) -> list[int]:
    """The lengths past which long rope takes other frequencies for all positions, so that earlier keys are stale."""
    return sorted({_switch_of(rope) for rope in _ropes(model) if rope.kind == "longrope"})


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
    """Chooses each rope's frequencies with tensor ops, so that export sees no branch on the length.

    Dynamic rope remembers the longest text so far. In a generation that is the present one.
    """
    with ExitStack() as stack:
        for rope in filter(_has_a_branch, _ropes(model)):
            module, layer_type = rope.module, rope.layer_type
            prefix = f"{layer_type}_" if layer_type else ""
            frequencies = _frequencies(rope, positions, getattr(module, f"{prefix}original_inv_freq"))
            fixed = module.rope_type | {layer_type: "default"} if layer_type else "default"
            stack.enter_context(_shadowed(module, {f"{prefix}inv_freq": frequencies, "rope_type": fixed}))
        yield


def _has_a_branch(rope: _Rope) -> bool:
    return "dynamic" in rope.kind or (rope.kind == "longrope" and transformers_version() < _TRACEABLE_LONG_ROPE)


def _frequencies(rope: _Rope, positions: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    length, is_long = positions.max() + 1, rope.kind == "longrope"
    switch = _switch_of(rope) if is_long else rope.module.original_max_seq_len
    scaled, _ = ROPE_INIT_FUNCTIONS[rope.kind](
        rope.module.config, positions.device, seq_len=switch + 1 if is_long else length, layer_type=rope.layer_type
    )
    return torch.where(length > switch, scaled, original)


def _switch_of(rope: _Rope) -> int:
    parameters = rope.module.config.rope_parameters
    return (parameters[rope.layer_type] if rope.layer_type else parameters)["original_max_position_embeddings"]


@contextmanager
def _shadowed(module: Any, values: dict[str, Any]) -> Iterator[None]:
    """Sets attributes for a while, without `setattr`, which export would record as a write to a buffer."""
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
