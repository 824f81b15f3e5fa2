"""What a model writes after a prompt, in words, for a report that is asked to show its samples."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import torch

from castplan.base.log import tolerating
from castplan.capture import huggingface, low_models
from castplan.capture.generation.prompts import continued, prompt_in
from castplan.inputs.samples import Batch
from castplan.models.checkpoints import NoTokenizerError, checkpoint_of, tokenizer_in
from castplan.programs.generation import Continued
from castplan.report.samples import Answering


def in_torch(model: Any, module: Any, prompts: Sequence[Batch]) -> Answering:
    """`module` is the converted twin of `model`."""
    model = huggingface.inside_peft(model)
    words, fp32 = words_for(model), low_models.in_fp32(model) if low_models.is_low(model) else model

    def answers(batch: int, row: int) -> tuple[str, str]:
        prompt = {name: rows[row : row + 1] for name, rows in prompt_in(fp32, prompts[batch]).items()}
        runs = (continued(writer, prompt) for writer in (fp32, module))
        exact, rounded = (words(with_ends(model, run).tokens[0, run.prompt_length :]) for run in runs)
        return exact, rounded

    return answers


def with_ends(model: Any, run: Continued) -> Continued:
    """A run is kept from ending, so that all have one length. This puts the end token wherever it was the top one."""
    top, tokens = run.logits[:-1].argmax(-1).T, run.tokens.clone()
    ends = torch.tensor(huggingface.special_tokens(model, "eos_token_id")).to(top)
    tokens[:, run.prompt_length :] = top.where(torch.isin(top, ends), tokens[:, run.prompt_length :])
    return run._replace(tokens=tokens)


def words_for(model: Any) -> Callable[[torch.Tensor], str]:
    """A function from new tokens to their text, up to its end."""
    ends, tokenizer = huggingface.special_tokens(model, "eos_token_id"), None
    with tolerating("The model has no known tokenizer, so its tokens are shown as numbers.", NoTokenizerError):
        tokenizer = tokenizer_in(checkpoint_of(model))

    def words(tokens: torch.Tensor) -> str:
        written = list(takewhile(lambda token: token not in ends, tokens.tolist()))
        return " ".join(map(str, written)) if tokenizer is None else tokenizer.decode(written)

    return words
