"""Generates from a folder in Optimum's layout, whoever wrote it, on tokens that are given."""

import importlib
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy

from ..base.errors import CastplanError
from ..base.generation import ENCODER_MASK, FILE_NAMES, HIDDEN_STATES, MASK, PAST, POSITIONS, PRESENT, TOKENS, spans
from .session import BaseSession, Input, Options


class Session(BaseSession):
    """The option `runtime` names what runs each file. A run gives the logits by step, row and token."""

    def __init__(self, path: Path, options: Options) -> None:
        runtime = importlib.import_module(f"..backends.{options['runtime']}", __package__)
        opener, names = getattr(runtime, "Part", runtime.Session), FILE_NAMES[options["format"]]
        self._parts: list[BaseSession] = []

        def opened(*choices: str | None) -> Any:
            name = next((choice for choice in choices if choice and (path / choice).is_file()), None)
            self._parts += [] if name is None else [opener(path / name, options)]
            return name and _Named(self._parts[-1], name)

        self._encoder, self._cross = opened(names.encoder), opened(names.cross)
        self._first = opened(names.merged_decoder, names.decoder, names.alone)
        is_merged = names.merged_decoder and (path / names.merged_decoder).is_file()
        self._later = (None if is_merged else opened(names.decoder_with_past)) or self._first
        self._has_cache = self._later.session.has_state or any(name.startswith(PAST) for name in self._later.inputs)
        # A simulation is slow, so it gets most tokens in one call if the decoder takes any number of them.
        self._is_quick = options["is_simulation"] and self._later.inputs[TOKENS][1][1] is None

    @property
    def first_overflow(self) -> str | None:  # type: ignore[override]
        return next(filter(None, (part.first_overflow for part in self._parts)), None)

    def inputs(self) -> list[Input] | None:
        return None

    def runs_on(self) -> str:
        return self._first.session.runs_on()

    def low_arithmetic(self) -> list[str]:
        return self._first.session.low_arithmetic()

    def bind(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
        return partial(self._generate, **kwargs)

    def pace(self, call: dict[str, Any]) -> tuple[float, float | None]:
        """The seconds until the first token, and the tokens that each row then gets in a second."""
        times = [time.perf_counter()]
        self._generate(**call, on_step=lambda *_: times.append(time.perf_counter()))
        first, *steps = numpy.diff(times).tolist()
        return first, 1 / statistics.median(steps) if steps else None

    def continuation(self, call: dict[str, Any], preferred: Any) -> Any:
        """A row keeps the given tokens while its top one is the `preferred` of that step, and then takes its own."""
        tokens, strayed = call["tokens"].copy(), numpy.zeros(len(call["tokens"]), bool)

        def choose(end: int, logits: Any) -> None:
            if end < tokens.shape[1]:
                strayed[logits.argmax(-1) != preferred[end - call["prompt"]]] = True
                tokens[strayed, end] = logits.argmax(-1)[strayed]

        self._generate(**call | {"tokens": tokens}, on_step=choose)
        return tokens

    def _generate(
        self, encoder_inputs: Mapping[str, Any], tokens: Any, mask: Any, prompt: int, on_step: Any = lambda *_: None
    ) -> Any:
        if bool(encoder_inputs) != bool(self._encoder):
            has = "an encoder, and the model has none" if self._encoder else "no encoder, and the model has one"
            raise CastplanError(f"The folder has {has}. Check that it was made from this model.")
        known: dict[str, Any] = {}
        if self._encoder:
            main = next(iter(encoder_inputs.values()))
            known[HIDDEN_STATES] = next(iter(self._encoder(encoder_inputs).values()))
            known[ENCODER_MASK] = encoder_inputs.get(MASK, numpy.ones((len(main), known[HIDDEN_STATES].shape[1])))
        if self._cross:
            known |= _as_past(self._cross(known))
        mask = numpy.ones_like(tokens) if mask is None else mask
        positions, logits = numpy.maximum(mask.cumsum(1) - 1, 0), []
        self._first.session.reset()
        for new, end in spans(prompt, tokens.shape[1], self._is_quick):
            start = new if self._has_cache else 0
            step = {TOKENS: tokens[:, start:end], MASK: mask[:, :end], POSITIONS: positions[:, start:end]}
            step |= {"cache_position": numpy.arange(start, end), "beam_idx": numpy.arange(len(tokens))}
            outputs = (self._later if new else self._first)(known | step | {"use_cache_branch": [new > 0]})
            # After its first step, a merged decoder gives placeholders for the encoder's keys and values.
            known |= {name: past for name, past in _as_past(outputs).items() if not (new and ".encoder." in name)}
            logits.append(numpy.asarray(outputs["logits"][:, new - end if new else -1 :], numpy.float32))
            on_step(end, logits[-1][:, -1])
        return numpy.concatenate(logits, 1).swapaxes(0, 1)


class _Named:
    """One file, which takes what it declares from all that is known."""

    def __init__(self, session: Any, name: str) -> None:
        self.session, self._name = session, name
        declared = zip(session.inputs(), session.shapes(), strict=True)
        self.inputs = {name: (dtype, shape) for (name, dtype, _), shape in declared}

    def __call__(self, known: Mapping[str, Any]) -> dict[str, Any]:
        return self.session.run("forward", [self._input(name, known) for name in self.inputs], {})

    def _input(self, name: str, known: Mapping[str, Any]) -> Any:
        dtype, shape = self.inputs[name]
        if name in known:
            return known[name] if dtype is None else numpy.ascontiguousarray(known[name], dtype)
        if name.startswith(PAST) and len(shape) == 4:  # A file that leaves its heads free takes any that are empty.
            return numpy.zeros((len(known[TOKENS]), shape[1] or 1, 0, shape[3] or 1), dtype or numpy.float32)
        raise CastplanError(
            f"{self._name} takes {name}, which a generation does not have. It can give {', '.join(known)}, and a "
            "cache of keys and values by row, head, position and channel."
        )


def _as_past(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name.replace(PRESENT, PAST): value for name, value in outputs.items() if name.startswith(PRESENT)}
