"""One generation on the tokens that FP32 chose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from castplan.base.generation import MASK, spans
from castplan.inputs.episodes import Episode, Steps
from castplan.inputs.samples import Batch
from castplan.programs.program import Inputs

GENERATE = "generate"  # The one entry that a user sees.
ENCODER, CROSS, DECODER = "encoder_step", "cross_step", "decoder_step"  # The calls that it is made of.


class Continued(NamedTuple):
    """One batch of prompts, and what FP32 made of it."""

    encoder_inputs: dict[str, torch.Tensor]  # It is empty for a model with no encoder.
    tokens: torch.Tensor  # All that the decoder is given: its prompt, and each new token but the last.
    mask: torch.Tensor | None  # For those tokens. A decoder that follows an encoder has none.
    logits: torch.Tensor  # By step, row and token.

    @property
    def prompt_length(self) -> int:
        return self.tokens.shape[1] - len(self.logits) + 1


@dataclass(frozen=True)
class Layout:
    """What a decoder takes besides tokens."""

    takes_positions: bool
    cache_shapes: Sequence[tuple[int, int]]  # For each tensor of the cache, its heads and the size of one.
    # Whether a token is treated by its own position alone, and not by the length of the longest text in the batch.
    is_alike_at_any_length: bool = False
    has_own_head_size: bool = False  # Whether it differs from the width of the model over its heads.


@dataclass(frozen=True)
class Generation(Episode):
    layout: Layout
    run: Continued

    @property
    def first(self) -> Inputs:
        if self.run.encoder_inputs:
            return [ENCODER, *self.run.encoder_inputs.values()]
        return self._decoder_inputs(0, self.run.prompt_length, self._no_past(), ())

    @property
    def calls(self) -> int:
        return 3

    def play(self, call: Callable[[Inputs], Any], quickly: bool = False) -> Steps:
        run, past, cross, logits = self.run, self._no_past(), (), list[torch.Tensor]()
        if run.encoder_inputs:
            cross = call([CROSS, call(self.first)["last_hidden_state"]])["cross"]
        for start, end in spans(run.prompt_length, run.tokens.shape[1], quickly):
            outputs = call(self._decoder_inputs(start, end, past, cross))
            past = outputs["present"]
            logits += (outputs["logits"] if start else outputs["logits"][:, -1:].clone()).unbind(1)
        return as_steps(logits)

    def part_to_time(self) -> "Generation":
        """One row, as most people generate. The samples are batched only to be judged sooner."""
        run = self.run
        given, mask = {name: rows[:1] for name, rows in run.encoder_inputs.items()}, run.mask
        start = 0 if mask is None else int(mask[0].argmax())  # Its padding comes first.
        row = Continued(given, run.tokens[:1, start:], None if mask is None else mask[:1, start:], run.logits[:, :1])
        return Generation(self.layout, row)

    def in_parts(self, count: int) -> Sequence[Episode]:
        """Some rows each. If a row is still too much, it loses the start of its prompt."""
        run, (rows, length) = self.run, self.run.tokens.shape
        if run.mask is None:
            return super().in_parts(count)
        start = min(max(length - length * rows // count, 0), run.prompt_length - 1)
        step = max(rows // count, 1)
        parts = zip(run.tokens.split(step), run.mask.split(step), run.logits.split(step, 1), strict=True)
        return [
            Generation(self.layout, Continued({}, tokens[:, start:], mask[:, start:], logits))
            for tokens, mask, logits in parts
        ]

    def in_one_call(self, call: Callable[[Inputs], Any]) -> Steps:
        """It gives the logits that `play` does, but no call reads the cache."""
        run = self.run
        cross = call([CROSS, call(self.first)["last_hidden_state"]])["cross"] if run.encoder_inputs else ()
        logits = call(self._decoder_inputs(0, run.tokens.shape[1], self._no_past(), cross))["logits"]
        return as_steps(logits[:, run.prompt_length - 1 :].unbind(1))

    def _no_past(self) -> Sequence[torch.Tensor]:
        rows, device = len(self.run.tokens), self.run.tokens.device
        return [torch.zeros(rows, heads, 0, size, device=device) for heads, size in self.layout.cache_shapes]

    def _decoder_inputs(self, start: int, end: int, past: Sequence[Any], cross: Sequence[Any]) -> Inputs:
        run = self.run
        if run.mask is None:
            others = [mask for name, mask in run.encoder_inputs.items() if name == MASK]
        else:
            positions = (run.mask.cumsum(1) - 1).clamp(min=0)[:, start:end].contiguous()
            others = [run.mask[:, :end].contiguous(), *([positions] if self.layout.takes_positions else [])]
        return [DECODER, run.tokens[:, start:end].contiguous(), *others, *past, *cross]


def as_steps(logits: Any) -> Steps:
    return Steps({"logits": step} for step in logits)


def folder_call(run: Continued) -> Batch:
    """The whole generation as one call of a folder's session."""
    return Batch(
        (), {"encoder_inputs": run.encoder_inputs, "tokens": run.tokens, "mask": run.mask, "prompt": run.prompt_length}
    )


def from_folder_call(call: Batch) -> Continued:
    """Of the logits, only their number is known."""
    given = call.kwargs
    logits = torch.empty(given["tokens"].shape[1] - given["prompt"] + 1, 0, 0)
    return Continued(given["encoder_inputs"], given["tokens"], given["mask"], logits)
