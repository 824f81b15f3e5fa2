"""A program whose samples are episodes."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from torch import nn

from castplan.core.edits import Edits
from castplan.core.plan import Fingerprints
from castplan.inputs.episodes import Episode, Steps
from castplan.programs.program import CallProgram, Converted, Inputs, Probe, Run


class EpisodicProgram:
    """Implements `Program` on top of one for single calls. Each episode starts from the same state."""

    def __init__(self, calls: CallProgram) -> None:
        self._calls = calls
        self.graph, self.device, self.notes, self.is_torch = calls.graph, calls.device, calls.notes, calls.is_torch

    @property
    def fingerprints(self) -> Fingerprints:
        return self._calls.fingerprints

    @property
    def entries(self) -> Sequence[str]:
        return self._calls.entries

    @property
    def layers(self) -> Collection[int]:
        return self._calls.layers

    @property
    def encodable(self) -> Collection[int]:
        return self._calls.encodable

    def entry_of(self, inputs: Any) -> str:
        return self._calls.entry_of(inputs.first)

    def observe(self, inputs: Any, probe: Probe | None = None) -> Any:
        is_timing = probe and probe.is_timing
        return self._play(inputs, partial(self._calls.observe, probe=probe), quickly=not is_timing)

    def reference(self, inputs: Any) -> Any:
        return self._play(inputs, self._calls.reference, quickly=False)

    def runner(self, edits: Edits, emulate: bool, probe: Probe | None = None) -> Run:
        run = self._calls.runner(edits, emulate, probe)
        # A call depends on those before it, so a trial can reuse nothing of an earlier one.
        return lambda inputs, _: self._play(inputs, lambda step: run(step, None), emulate or probe is not None)

    def build(self, edits: Edits) -> nn.Module:
        return self._calls.build(edits)

    def converted(self, edits: Edits, example: Inputs, outputs: Any) -> Converted:
        return self._calls.converted(edits, example, outputs[0])

    def call(self, module: nn.Module, inputs: Any) -> Callable[[], Any]:
        return partial(inputs.play, lambda step: self._calls.call(module, step)())

    def size_limits(self) -> list[str]:
        return self._calls.size_limits()

    def original(self, borrows_weights: bool = False) -> nn.Module | None:
        return self._calls.original(borrows_weights)

    def forget_trials(self) -> None:
        self._calls.forget_trials()

    def weight_bytes(self, edits: Edits | None) -> int:
        return self._calls.weight_bytes(edits)

    def _play(self, inputs: Any, call: Callable[[Inputs], Any], quickly: bool) -> Steps:
        episode: Episode = inputs
        with self._calls.in_turn(self._calls.entry_of(episode.first)):
            return episode.play(call, quickly)
