"""Captures the encoder, the keys and values of its result, and the decoder's step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.export import Dim

from castplan.base.errors import CaptureError, CastplanError, summary
from castplan.base.generation import ENCODER_MASK, HIDDEN_STATES, MASK, POSITIONS, TOKENS
from castplan.base.log import tolerating
from castplan.capture import huggingface, low_models
from castplan.capture.entries import as_entry
from castplan.capture.exported.capture import check_same
from castplan.capture.exported.hidden_branches import check_hidden_branches
from castplan.capture.exported.hidden_sizes import check_hidden_sizes
from castplan.capture.exported.joined import JoinedProgram
from castplan.capture.exported.program import CapturedProgram
from castplan.capture.exported.size_branches import without_harmless_branches
from castplan.capture.exported.tracing import trace, trace_once
from castplan.capture.exported.trials import twins_of
from castplan.capture.exported.value_reads import ValueReads
from castplan.capture.generation import prompts, rope
from castplan.capture.generation.program import GenerationProgram
from castplan.capture.generation.steps import CachedCalls, taking
from castplan.inputs.conditions import SIZE, operation, parts_of
from castplan.inputs.samples import Batch, each_fitted
from castplan.inputs.short_steps import only_refuses_short_steps
from castplan.inputs.sizes import Sizes, is_vacuous, only_excludes_one, shapes_of
from castplan.inputs.spool import Mapped, Spool
from castplan.models.python_model import preserved
from castplan.process._compat import pytree
from castplan.process.probing import probing
from castplan.programs.generation import CROSS, DECODER, ENCODER, Continued, Generation, Layout
from castplan.programs.program import Captured, Inputs
from castplan.weights.store import check_precision, main_dtype

# The example's past and new tokens. No two of its sizes are equal, so that tracing ties none by chance.
_PAST, _NEW = 5, 3


def capture_generation(given: Any, batches: Sequence[Batch]) -> Captured:
    given = huggingface.inside_peft(given)
    model: Any = low_models.in_fp32(given) if low_models.is_low(given) else given
    check_precision(model.parameters())
    if model.training:
        raise CastplanError("The model is in training mode. Call model.eval() first.")
    read = Spool(each_fitted(batches, partial(prompts.prompt_in, model)))
    pair = prompts.padded_pair(model, read[0], read[len(read) - 1])
    calls = CachedCalls(model)
    examples = _examples(model, calls, pair)
    has_padding = any(
        len(prompt[model.main_input_name]) > 1 and not prompt.get(MASK, torch.zeros(1)).all() for prompt in read
    )
    for _ in each_fitted([read[0]], partial(prompts.continued, model, steps=1)):
        pass  # A model that cannot generate should fail before the long steps.

    functions = {ENCODER: calls.encoder, CROSS: calls.cross, DECODER: calls.decoder}
    with huggingface.quiet():
        programs = {name: _captured(model, name, functions[name], example) for name, example in examples.items()}
        is_alike = all(map(_names_no_length, programs[DECODER].interface.sizes.conditions))
        if not model.config.is_encoder_decoder:
            _guard_positions(model, programs[DECODER], examples[DECODER])
            _guard_switches(model, programs[DECODER])
    inputs = {name: program.interface.gather((), examples[name]) for name, program in programs.items()}
    shapes = [(past.shape[1], past.shape[3]) for past in examples[DECODER]["past"]]
    takes_positions = POSITIONS in examples[DECODER]
    is_alike &= takes_positions and not rope.follows_the_length(model)
    layout = Layout(takes_positions, shapes, is_alike, _has_own_head_size(model, shapes))
    may_share_calls = is_alike and not model.config.is_encoder_decoder
    runs = _continued(model, [*read, *([] if has_padding else [pair])], may_share_calls)
    others = list(prompts.at_other_lengths(model, runs))
    program = GenerationProgram(JoinedProgram(programs, inputs), model, layout, others)
    if model is not given:
        program.notes.append(low_models.NOTE.format(main_dtype(given.parameters())).partition(" The result")[0])
    episodes: Any = Mapped(partial(Generation, layout), runs)
    return Captured(program, episodes, [])


def _continued(model: Any, read: Sequence[Any], may_share_calls: bool) -> Sequence[Continued]:
    if may_share_calls:
        with tolerating("A prompt fails, so they are continued one by one to find it.", CastplanError):
            return Spool(prompts.continued_together(model, read))
    return Spool(each_fitted(read, partial(prompts.continued, model)))


def _examples(model: Any, calls: CachedCalls, pair: Mapping[str, torch.Tensor]) -> dict[str, dict[str, Any]]:
    """Each entry's arguments, in the order in which a generation passes them."""
    has_encoder, hidden, examples = model.config.is_encoder_decoder, None, dict[str, dict[str, Any]]()
    vocabulary_size = model.config.get_text_config(decoder=True).vocab_size
    tokens = torch.arange(2 * (_PAST + _NEW), device=model.device).view(2, -1) % vocabulary_size
    try:
        with preserved(model), huggingface.quiet():
            if has_encoder:
                examples[ENCODER] = {name: pair[name] for name in (model.main_input_name, MASK) if name in pair}
                hidden = calls.encoder(**examples[ENCODER])["last_hidden_state"]
                examples[CROSS], calls.hidden_size = {HIDDEN_STATES: hidden}, hidden.shape[-1]
            cache = calls.first_cache(tokens[:, :_PAST], hidden)
            cross = calls.cross(hidden)["cross"] if hidden is not None else []
    except CastplanError:
        raise
    except Exception as error:  # The model is the user's code.
        raise CastplanError(
            f"The FP32 model itself fails with a cache ({summary(error)}). Check the prompts."
        ) from error

    step: dict[str, Any] = {TOKENS: tokens[:, _PAST:].contiguous()}
    if not has_encoder:
        step[MASK] = torch.ones_like(tokens)
        step[MASK][1, 0] = 0
        step |= {POSITIONS: (step[MASK].cumsum(1) - 1)[:, _PAST:].contiguous()} if calls.takes_positions else {}
    elif MASK in pair:
        step[ENCODER_MASK] = pair[MASK]
    # A sliding window may have dropped some of the past, which is all kept here.
    step["past"] = [past[:, :, torch.arange(_PAST) % past.shape[2]].contiguous() for past in cache]
    return examples | {DECODER: step | ({"cross": [tensor.contiguous() for tensor in cross]} if cross else {})}


def _captured(model: Any, name: str, function: Any, example: dict[str, Any]) -> CapturedProgram:
    entry, batch = as_entry(model, name, taking(list(example), function)), Batch((), example)
    shapes = {argument: _free_axes(value) for argument, value in example.items()}
    try:
        traced = trace(entry, batch, model.device, shapes)
    except CaptureError as error:
        cause = str(error).rpartition("\n")[0]
        raise CaptureError(
            f"{cause}\nLeave task out to convert one uncached pass, and serve it with castplan.apply."
        ) from error
    if not all(map(_holds_at_any_length, traced.interface.sizes.conditions)):
        traced = without_harmless_branches(traced, partial(trace_once, entry, batch, traced.attempt, shapes))
    names, lengths = traced.interface.names, shapes_of(pytree.tree_leaves(example))
    # Every generation has sizes of 0 and 1, and is compared with the model's own, so these need no guard.
    conditions = (part for part in traced.interface.sizes.conditions if not only_excludes_one(part))
    sizes = Sizes(part for part in conditions if not only_refuses_short_steps(part, names, lengths))
    program = CapturedProgram(traced.exported, replace(traced.interface, sizes=sizes), model.device, entry)
    program.traced_reads, program.traced_calls = traced.value_reads, traced.calls
    inputs = program.interface.gather((), example)
    check_same(program, inputs)
    _check_own_code(program, inputs)
    return program


def _check_own_code(program: CapturedProgram, example: Inputs) -> None:
    """A subclass or a hook may have branches that tracing skipped."""
    twins, reads = twins_of(program), ValueReads()
    twins.model(example, reads)
    if reads.calls:
        in_transformers = reads.answers.keys() - reads.calls.keys()
        check_hidden_branches(twins._replace(captured_reads={*twins.captured_reads, *in_transformers}), example, ())
        names = program.interface.names
        new_tokens = [(names.index(name), 1) for name in (TOKENS, POSITIONS, MASK) if name in names]
        check_hidden_sizes(twins, example, (), [new_tokens] if new_tokens else [])


def _free_axes(value: Any) -> Any:
    if isinstance(value, list):
        return [{0: Dim.AUTO, 2: Dim.AUTO}] * len(value)
    return dict.fromkeys(range(value.dim()), Dim.AUTO)


def _holds_at_any_length(condition: Any) -> bool:
    return only_excludes_one(condition) or is_vacuous(condition) or condition.name == "Eq"


def _has_own_head_size(model: Any, cache_shapes: Sequence[tuple[int, int]]) -> bool:
    config = model.config.get_text_config(decoder=True)
    width, heads = getattr(config, "hidden_size", None), getattr(config, "num_attention_heads", None)
    return isinstance(width, int) and isinstance(heads, int) and any(size != width // heads for _, size in cache_shapes)


def _names_no_length(condition: Any) -> bool:
    """Whether the condition only relates sizes to each other, or fixes the heads of the cache."""
    return condition.name == "Eq" or all(abs(number) <= 1 for number in _constants_in(condition))


def _constants_in(part: Any) -> list[int]:
    if part.is_Integer:
        return [int(part)]
    return [number for inner in parts_of(part)[1:] for number in _constants_in(inner)]


def _guard_switches(model: Any, program: CapturedProgram) -> None:
    """A step that crosses a switch of long rope would mix keys of both frequencies. It needs the whole text again."""
    names = program.interface.names
    past, total = SIZE[names.index("past[0]"), 2], SIZE[names.index(MASK), 1]
    for switch in rope.switches_of(model):
        sides = operation("LtE", total, switch), operation("Gt", past, switch), operation("Eq", past, 0)
        _require(program, operation("Or", *sides))


def _require(program: CapturedProgram, condition: Any) -> None:
    program.interface = replace(program.interface, sizes=Sizes((*program.interface.sizes.conditions, condition)))


def _guard_positions(model: Any, program: CapturedProgram, example: Mapping[str, Any]) -> None:
    """Past the end of a table of positions the model fails, where a runtime may read zeros."""
    limit = prompts.position_limit(model)
    if limit is None or POSITIONS not in example:
        return
    beyond = {**example, POSITIONS: torch.full_like(example[POSITIONS], limit + _PAST)}
    with probing(program.device, "The model has no position past its stated limit.", CastplanError):
        program.run_model(Batch((), beyond))
        return
    _require(program, operation("LtE", SIZE[program.interface.names.index(MASK), 1], limit))
