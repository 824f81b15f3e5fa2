"""The calls that a generation is made of, with the key-value cache as plain tensors."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch

from castplan.base.errors import CastplanError
from castplan.base.generation import ENCODER_MASK, MASK, POSITIONS, TOKENS
from castplan.capture.generation import rope
from castplan.inputs.containers import items_of

Tensors = Sequence[torch.Tensor]

_SUPPORTED = ("DynamicLayer", "DynamicSlidingWindowLayer")
_EMPTY = "DummyLayer"  # The cache of a layer that has no attention, or reads the keys and values of another.


class CachedCalls:
    """Each public method is an entry. A cache is a flat list: the keys and then the values of each layer."""

    def __init__(self, model: Any) -> None:
        self._model = model
        parameters = inspect.signature(model.forward).parameters
        self.takes_positions = POSITIONS in parameters
        # Newer models know only the first name, and would take the second for an option that they can ignore.
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self.hidden_size = 0  # The width of the encoder's result, once it is known.
        self._is_paired = False  # A decoder that could follow an encoder keeps an empty half for it.
        self._empty_layers: dict[int, Any] = {}

    def encoder(self, **inputs: torch.Tensor) -> dict[str, Any]:
        return {"last_hidden_state": self._model.get_encoder()(**inputs, return_dict=True).last_hidden_state}

    def cross(self, encoder_hidden_states: torch.Tensor) -> dict[str, Any]:
        """All of the decoder runs, and the graph keeps only what these keys and values need."""
        start = encoder_hidden_states.new_zeros(encoder_hidden_states.shape[0], 2, dtype=torch.long)
        cache = _pair(_holding(()), _holding(()))
        self._run(cache, decoder_input_ids=start, encoder_outputs=(encoder_hidden_states,))
        return {"cross": tensors_in(cache.cross_attention_cache)}

    def decoder(self, **inputs: Any) -> dict[str, Any]:
        tokens, past, cross = inputs.pop(TOKENS), inputs.pop("past"), inputs.pop("cross", ())
        for tensors in (past, cross):  # One symbol for each size keeps tracing quick, and the graph's sums short.
            for tensor in tensors:
                torch._check(tensor.shape[0] == tokens.shape[0])
                torch._check(tensor.shape[2] == tensors[0].shape[2])
        if not cross:
            cache = _holding(past, self._empty_layers)
            whole = _pair(cache, _holding(())) if self._is_paired else cache
            if POSITIONS not in inputs:
                return {"logits": self._run(whole, input_ids=tokens, **inputs), "present": tensors_in(cache)}
            tokens = rope.with_stale_cache_refused(self._model, tokens, inputs[POSITIONS], past[0])
            with rope.without_branches(self._model, inputs[POSITIONS]):
                return {"logits": self._run(whole, input_ids=tokens, **inputs), "present": tensors_in(cache)}
        cache = _pair(_holding(past), _holding(cross))
        # The model looks only at the shape of the encoder's result, since it has the keys and values.
        hidden = torch.zeros(tokens.shape[0], cross[0].shape[2], self.hidden_size, device=tokens.device)
        given = {MASK: inputs[ENCODER_MASK]} if ENCODER_MASK in inputs else {}
        logits = self._run(cache, decoder_input_ids=tokens, encoder_outputs=(hidden,), **given)
        return {"logits": logits, "present": tensors_in(cache.self_attention_cache)}

    def first_cache(self, tokens: torch.Tensor, hidden: torch.Tensor | None) -> list[torch.Tensor]:
        """What the decoder's own cache holds after these tokens. Any kind that cannot be flattened is an error."""
        given = {TOKENS: tokens} if hidden is None else {"decoder_input_ids": tokens, "encoder_outputs": (hidden,)}
        outputs = dict(items_of(self._model(**given, use_cache=True, return_dict=True)) or {})
        found = outputs.get("cache", outputs.get("past_key_values"))
        halves = [getattr(found, f"{kind}_attention_cache", found) for kind in ("self", "cross")]
        self._is_paired = halves[0] is not found
        kinds = {type(layer).__name__ for half in halves for layer in getattr(half, "layers", [half])}
        if unknown := sorted(kinds - {*_SUPPORTED, _EMPTY}):
            has = "keeps no key-value cache" if found is None else f"has a cache with {', '.join(unknown)}"
            raise CastplanError(
                f"{type(self._model).__name__} {has}. The kinds that can be saved are those of full and of "
                f"sliding-window attention: {', '.join(_SUPPORTED)}. Leave task out to convert one uncached pass, "
                "and serve it with castplan.apply."
            )
        own: Any = halves[0]
        self._empty_layers = {n: layer for n, layer in enumerate(own.layers) if type(layer).__name__ == _EMPTY}
        return tensors_in(own)

    def _run(self, cache: Any, **inputs: Any) -> torch.Tensor:
        if "encoder_outputs" in inputs:
            from transformers.modeling_outputs import BaseModelOutput

            inputs["encoder_outputs"] = BaseModelOutput(*inputs["encoder_outputs"])
        return self._model(**inputs, **{self._cache_name: cache}, use_cache=True, return_dict=True).logits


def taking(names: Sequence[str], function: Callable[..., Any]) -> Callable[..., Any]:
    """The function with exactly these arguments, which export reads from its signature."""
    signature = inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(**signature.bind(*args, **kwargs).arguments)

    call.__signature__ = signature  # type: ignore[attr-defined]
    return call


def tensors_in(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values) if tensor is not None]


def _holding(tensors: Tensors, empty_layers: Mapping[int, Any] = MappingProxyType({})) -> Any:
    """A cache with these keys and values. Every layer keeps all its past, and a sliding window is left to the mask."""
    import transformers

    cache = transformers.DynamicCache()
    numbers = [n for n in range(len(tensors) // 2 + len(empty_layers)) if n not in empty_layers]
    for number, keys, values in zip(numbers, tensors[::2], tensors[1::2], strict=True):
        cache.update(keys, values, number)
        cache.layers[number].keys, cache.layers[number].values = keys, values  # `update` has made copies.
    for number, layer in sorted(empty_layers.items()):
        cache.layers[number : number + 1] = [layer]
    return cache


def _pair(own: Any, cross: Any) -> Any:
    import transformers

    return transformers.EncoderDecoderCache(own, cross)
