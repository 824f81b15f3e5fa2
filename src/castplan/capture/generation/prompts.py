"""Reads the prompts, and lets the FP32 model continue them with its own `generate()`."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from castplan.base.errors import CastplanError, summary
from castplan.base.generation import MASK, TOKENS
from castplan.base.log import log
from castplan.capture import huggingface
from castplan.capture.generation.rope import switches_of
from castplan.inputs.samples import Batch, read_batches
from castplan.metrics.outputs import difference
from castplan.models.checkpoints import NoTokenizerError, checkpoint_of, tokenizer_in
from castplan.models.python_model import preserved, user_line
from castplan.process.state import SAME
from castplan.programs.generation import Continued

STEPS = 32  # How many tokens are generated for each prompt.
_FEW_STEPS = 4
_LONG_PROMPT = 384
_MOST_ROWS_TOGETHER = 16
_FEWEST_PROMPTS_TO_JOIN = 3
_RUNS_IN_THE_LONG_PROMPT = 8


def check_can_generate(model: Any) -> None:
    model = huggingface.inside_peft(model)
    can_generate: Any = getattr(model, "can_generate", None)
    if not (isinstance(model, nn.Module) and huggingface.is_pretrained(model) and can_generate()):
        raise CastplanError(
            f'task="generate" needs a transformers model with generate(), and {type(model).__name__} is none. Load it '
            "with AutoModelForCausalLM, AutoModelForSeq2SeqLM or AutoModelForSpeechSeq2Seq, or leave task out."
        )


def read_prompts(model: Any, samples: Any) -> Sequence[Batch]:
    """Text goes through the model's own tokenizer."""
    check_can_generate(model)
    texts = [samples] if isinstance(samples, str) else samples
    if isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts):
        try:
            tokenizer = tokenizer_in(checkpoint_of(huggingface.inside_peft(model)))
        except NoTokenizerError as error:
            raise CastplanError(
                f"The prompts are text, and the model's tokenizer is not known, because {error}. Pass "
                'tokenizer(text, return_tensors="pt") for each.'
            ) from error
        samples = [tokenizer(text, return_tensors="pt") for text in texts]
    return read_batches(samples, None)


def prompt_in(model: Any, batch: Batch) -> dict[str, torch.Tensor]:
    main = model.main_input_name
    given = dict(zip((main, MASK), batch.args, strict=False)) | batch.kwargs
    if not isinstance(given.get(main), torch.Tensor) or len(batch.args) > 2:
        raise CastplanError(f"A prompt needs the tensor {main}, and this one has {', '.join(given)}.")
    known = {main, MASK, *([huggingface.DECODER_INPUT] if model.config.is_encoder_decoder else [])}
    # Some tokenizers add token types, which are all zero for one text.
    others = [name for name, value in given.items() if name not in known and value is not None]
    if unknown := [name for name in others if name != "token_type_ids" or given[name].any()]:
        raise CastplanError(f"A prompt is made of {', '.join(sorted(known))}. Leave out {', '.join(unknown)}.")
    prompt = {name: given[name].to(model.device) for name in sorted(known) if given.get(name) is not None}
    if main != TOKENS:  # Optimum gives an encoder of sound or images no mask.
        return {name: tensor.float() if name == main else tensor for name, tensor in prompt.items() if name != MASK}
    if prompt[TOKENS].dim() != 2 or prompt[TOKENS].is_floating_point():
        raise CastplanError(f'{TOKENS} must be integers by row and position, as return_tensors="pt" gives them.')
    prompt = {MASK: torch.ones_like(prompt[TOKENS])} | prompt
    if prompt[MASK].shape != prompt[TOKENS].shape or not prompt[MASK].any(1).all():
        raise CastplanError(f"Each row of a prompt needs a token, and {MASK} needs the shape of {TOKENS}.")
    if not model.config.is_encoder_decoder and not prompt[MASK][:, -1].all():
        # A row is continued from its end, so its padding goes first.
        order = prompt[MASK].long().argsort(dim=1, stable=True)
        prompt = {name: rows.gather(1, order) for name, rows in prompt.items()}
    return {name: tensor.long() for name, tensor in prompt.items()}


def continued(model: Any, prompt: dict[str, torch.Tensor], steps: int = STEPS) -> Continued:
    has_encoder, limit = model.config.is_encoder_decoder, position_limit(model)
    steps = min(steps, limit // 2) if limit else steps
    if limit and not has_encoder:  # The end of a prompt that fills the model is what generation depends on most.
        prompt = {name: tensor[:, -(limit - steps) :] for name, tensor in prompt.items()}
    for switch in () if has_encoder else reversed(switches_of(model)):  # No cache outlives a switch of long rope.
        if prompt[MASK].sum(1).max() <= switch < prompt[TOKENS].shape[1] + steps - 1:
            steps = min(steps, switch // 2)
            prompt = {name: tensor[:, -(switch - steps) :] for name, tensor in prompt.items()}
    settings = {"max_new_tokens": steps, "min_new_tokens": steps, "max_length": None, "min_length": None}
    settings |= {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
    if "force_unique_generate_call" in inspect.signature(model.generate).parameters:
        settings["force_unique_generate_call"] = True  # Otherwise sound may be cut into segments.
    try:
        with preserved(model), huggingface.quiet():
            result = model.generate(
                **prompt, **settings, cache_implementation=None, output_logits=True, return_dict_in_generate=True
            )
    except Exception as error:  # The model is the user's code.
        raise CastplanError(
            f"The FP32 model's own generate() fails ({summary(error)}).{user_line(error)}\nCheck the prompt."
        ) from error
    tokens, logits = result["sequences"][:, :-1], torch.stack(result["logits"])
    if has_encoder:
        encoder_inputs = {name: prompt[name] for name in (model.main_input_name, MASK) if name in prompt}
        return Continued(encoder_inputs, tokens, None, logits)
    return Continued({}, tokens, functional.pad(prompt[MASK], (0, len(logits) - 1), value=1), logits)


def continued_together(model: Any, prompts: Iterable[dict[str, torch.Tensor]]) -> Iterator[Continued]:
    """Continues several prompts in one batch. The decoder must treat a row alike in any batch.

    A step spends its time reading the weights, so more rows cost little.
    """
    waiting: list[dict[str, torch.Tensor]] = []
    for prompt in prompts:
        if waiting and sum(len(own[TOKENS]) for own in (*waiting, prompt)) > _MOST_ROWS_TOGETHER:
            yield from _continued_as_one(model, waiting)
            waiting = []
        waiting.append(prompt)
    yield from _continued_as_one(model, waiting)


def _continued_as_one(model: Any, prompts: Sequence[dict[str, torch.Tensor]]) -> list[Continued]:
    lengths = [prompt[TOKENS].shape[1] for prompt in prompts]
    if len(prompts) < _FEWEST_PROMPTS_TO_JOIN or max(lengths) + STEPS > _long_prompt_length(model):
        return [continued(model, prompt) for prompt in prompts]
    fills, longest = {TOKENS: _filler_of(model), MASK: 0}, max(lengths)
    padded = {
        name: torch.cat([functional.pad(own[name], (longest - own[name].shape[1], 0), value=fill) for own in prompts])
        for name, fill in fills.items()
    }
    whole, rows = continued(model, padded), [len(prompt[TOKENS]) for prompt in prompts]
    assert whole.mask is not None
    parts = zip(lengths, whole.tokens.split(rows), whole.mask.split(rows), whole.logits.split(rows, 1), strict=True)
    runs = [
        Continued({}, tokens[:, longest - length :].clone(), mask[:, longest - length :].clone(), logits.clone())
        for length, tokens, mask, logits in parts
    ]
    shortest = lengths.index(min(lengths))
    if difference(continued(model, prompts[shortest], 2).logits, runs[shortest].logits[:2]) > SAME / 10:
        log.info("Padding changes this model's logits, so each prompt is continued alone.")
        return [continued(model, prompt) for prompt in prompts]
    return runs


def _long_prompt_length(model: Any) -> int:
    return min(position_limit(model) or _LONG_PROMPT, _LONG_PROMPT)


def _filler_of(model: Any) -> int:
    return max((huggingface.special_tokens(model, "pad_token_id", "eos_token_id") or [0])[0], 0)


def position_limit(model: Any) -> int | None:
    config = model.config.get_text_config(decoder=True)
    stated = (getattr(config, name, None) for name in ("max_target_positions", "max_position_embeddings"))
    return next((limit for limit in stated if isinstance(limit, int) and limit > 0), None)


def padded_pair(model: Any, first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Two prompts as one batch, in which text has padding."""
    main = model.main_input_name
    if main != TOKENS:
        other = second if second[main].shape[1:] == first[main].shape[1:] else first
        return {main: torch.cat([first[main][:1], other[main][:1]])}
    rows = [prompt[TOKENS][0][prompt[MASK][0].bool()] for prompt in (first, second)]
    longer, shorter = sorted(rows, key=len, reverse=True)
    longer = longer.repeat(3)[: max(len(longer), 3)]
    shorter = shorter[: len(longer) - 1]
    padding = (0, len(longer) - len(shorter)) if model.config.is_encoder_decoder else (len(longer) - len(shorter), 0)
    return {
        TOKENS: torch.stack([longer, functional.pad(shorter, padding, value=_filler_of(model))]),
        MASK: torch.stack([torch.ones_like(longer), functional.pad(torch.ones_like(shorter), padding)]),
    }


def at_other_lengths(model: Any, runs: Sequence[Continued]) -> Iterator[Continued]:
    """Continues a prompt of one token and a long one. Both are made of the first samples' text."""
    if model.main_input_name != TOKENS:
        return
    first_runs = (runs[number] for number in range(min(len(runs), _RUNS_IN_THE_LONG_PROMPT)))
    text = torch.cat([run.encoder_inputs.get(TOKENS, run.tokens)[0] for run in first_runs])
    longest = _long_prompt_length(model)
    for tokens in (text[-1:], text.repeat(longest // len(text) + 1)[:longest]):
        yield continued(model, {TOKENS: tokens[None], MASK: torch.ones_like(tokens)[None]}, _FEW_STEPS)
