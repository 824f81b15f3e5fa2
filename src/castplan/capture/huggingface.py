"""What a transformers model needs before it can be captured. Never imports transformers itself."""

import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from castplan.base.errors import CastplanError
from castplan.base.log import tolerating
from castplan.capture.eager_runs import run_eagerly
from castplan.inputs.interface import by_name, positional_names
from castplan.inputs.samples import Batch
from castplan.models.python_model import signature_of
from castplan.process._compat import replaced

DECODER_INPUT = "decoder_input_ids"
_GENERATED_TOKENS = 12
_RUN_BY_THE_WRAPPER = ("XLORA", "POLY")  # peft computes something for these adapters before each call.

CACHE_NOTE = 'The key-value cache is off: the result holds one uncached forward pass. task="generate" keeps it.'
DECODER_NOTE = (
    f"The samples had no {DECODER_INPUT}, so up to {_GENERATED_TOKENS} tokens of greedy FP32 generation filled "
    f"them. Pass {DECODER_INPUT} when you call the result."
)


def is_pretrained(module: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def inside_peft(model: Any) -> Any:
    """The transformers model that holds a peft model's adapters in its layers. Any other model is given back."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel):
        return model
    for config in map(model.peft_config.get, model.active_adapters):
        acts_on_the_prompt = config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)
        if acts_on_the_prompt or config.peft_type in _RUN_BY_THE_WRAPPER:
            raise CastplanError(
                f"This {type(config).__name__} works through peft's own forward, so it cannot be part of a folder "
                "that generates. Leave task out to convert one uncached pass, and serve it with castplan.apply."
            )
    return model.get_base_model()


def can_generate(model: Any) -> bool:
    parts: list[Any] = list(filter(is_pretrained, model.modules()))
    return any(part.can_generate() for part in parts)


def label_names(model: object) -> Mapping[int, str]:
    """The names of a classifier's classes. Any other model has none, although transformers makes up two."""
    parts: list[Any] = list(filter(is_pretrained, model.modules())) if isinstance(model, nn.Module) else []
    return (parts[0].config.id2label or {}) if parts and hasattr(parts[0], "num_labels") else {}


@contextmanager
def cache_off(model: nn.Module) -> Iterator[bool]:
    """Turn the key-value cache off for a while, and yield whether there was one."""
    configs = [module.config for module in model.modules() if is_pretrained(module)]
    caching: list[Any] = [config for config in configs if getattr(config, "use_cache", False)]
    with ExitStack() as stack:
        for config in caching:
            stack.enter_context(replaced(config, "use_cache", False))
        yield bool(caching)


@contextmanager
def quiet() -> Iterator[None]:
    """Keeps transformers from advising on calls that the user did not write."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def needs_decoder_inputs(model: nn.Module, batch: Batch, device: torch.device) -> bool:
    """True of an encoder-decoder model that cannot run on this batch as it is."""
    if not is_pretrained(model):
        return False
    signature = signature_of(model)
    given = by_name(positional_names(signature, len(batch.args)), *batch)
    has_cache = hasattr(given.get("cache"), "get_seq_length") or given.get("past_key_values") is not None
    if given.get("use_cache") or has_cache:
        raise CastplanError(
            "A key-value cache cannot be among the samples. Remove use_cache and the cache from them, and pass "
            'task="generate" to keep the cache.'
        )
    if DECODER_INPUT not in signature.parameters or given.get(DECODER_INPUT) is not None:
        return False
    with tolerating("The model does not run without decoder inputs, so they are generated.", CastplanError):
        run_eagerly(model, batch, device, ())
        return False
    return True


def with_decoder_inputs(model: nn.Module, batch: Batch, device: torch.device) -> Batch:
    """Generate greedily with plain forward passes, which every encoder-decoder model spells the same way."""
    start = special_tokens(model, "decoder_start_token_id", "bos_token_id", "pad_token_id")
    if not start:
        raise CastplanError(f"The model names no decoder start token. Add {DECODER_INPUT} to the samples.")
    ends = torch.tensor(special_tokens(model, "eos_token_id"), dtype=torch.long, device=device)
    tokens = torch.full((batch.tensors()[0].shape[0], 1), start[0], device=device)
    encoded: dict[str, Any] = {}
    for _ in range(_GENERATED_TOKENS):
        step = batch.kwargs | encoded | {DECODER_INPUT: tokens, "return_dict": True}
        output = run_eagerly(model, Batch(batch.args, step), device, ())
        encoded = {"encoder_outputs": (output.encoder_last_hidden_state,)}
        # A model with no language head has nothing to predict with.
        following = output.logits[:, -1:].argmax(-1) if "logits" in output else tokens[:, :1]
        tokens = torch.cat([tokens, following], dim=1)
        if torch.isin(tokens[:, 1:], ends).any(dim=1).all():
            break
    return Batch(batch.args, batch.kwargs | {DECODER_INPUT: tokens})


def special_tokens(model: nn.Module, *names: str) -> list[int]:
    """The tokens under the first of these names that the model sets."""
    configs = (getattr(model, "generation_config", None), model.config)
    found = (getattr(config, name, None) for name in names for config in configs)
    tokens: Any = next((candidate for candidate in found if candidate is not None), [])
    return [tokens] if isinstance(tokens, int) else list(tokens)
