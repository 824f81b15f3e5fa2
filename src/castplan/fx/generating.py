"""What the writers of folders get from a converted model that generates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from castplan.fx.execute import Executor
from castplan.fx.methods import ConvertedMethods
from castplan.fx.module import parts_of
from castplan.fx.portable import Exportable
from castplan.inputs.samples import Batch
from castplan.programs.generation import (
    DECODER,
    GENERATE,
    Continued,
    Generation,
    Layout,
    as_steps,
    folder_call,
    from_folder_call,
)
from castplan.programs.program import Inputs, chosen_entry


class Origin(NamedTuple):
    """What a folder needs besides the graphs."""

    location: str  # The hub name or the folder that the model was loaded from, if any.
    revision: str | None
    configs: Mapping[str, str]  # The text of each file.
    end_tokens: Sequence[int]


@dataclass(frozen=True)
class Generating:
    """A converted model that can be saved as a folder. It implements `Converted` and `FileSource`."""

    module: ConvertedMethods
    entries: Mapping[str, Exportable]
    layout: Layout
    origin: Origin
    other_lengths: Sequence[Continued]
    plays_episodes: ClassVar[bool] = True
    is_stateful: ClassVar[bool] = False

    @property
    def device(self) -> torch.device:
        return self.entries[DECODER].device

    def source_for(self, format: str, method: str | None = None) -> "Generating":
        chosen_entry([GENERATE], method)
        return self

    def call(self, inputs: Any) -> tuple[str, Batch]:
        return GENERATE, folder_call(inputs.run)

    def other_sizes(self) -> list[tuple[Batch, Any]]:
        return [(folder_call(run), as_steps(run.logits)) for run in self.other_lengths]

    def calls_in(self, generations: Sequence[Batch]) -> dict[str, list[Batch]]:
        """What each entry is given in these generations, each of which is in the form that `call` gives."""
        calls: dict[str, list[Batch]] = {name: [] for name in self.entries}

        def call(inputs: Inputs) -> Any:
            entry = self.entries[inputs[0]]
            calls[inputs[0]].append(batch := entry.batch(inputs[1:]))
            parts, flat = parts_of(entry.module), entry.interface.gather(*batch)
            executor = Executor(parts.code.graph, emulate=True)  # Real low kernels may be far slower.
            return entry.interface.result(executor.run(*(weight.tensor for weight in parts.weights), *flat))

        for generation in generations:
            Generation(self.layout, from_folder_call(generation)).play(call, quickly=True)
        return calls

    def notes(self) -> list[str]:
        return []

    def flattening(self) -> list[str]:
        return []
