"""A model that generates, which can be run under a plan and saved as a folder."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from castplan.base.generation import HIDDEN_STATES
from castplan.base.log import tolerating
from castplan.capture.episodic import EpisodicProgram
from castplan.capture.exported.joined import JoinedProgram
from castplan.core.edits import Edits
from castplan.fx.generating import Generating, Origin
from castplan.fx.portable import Exportable
from castplan.inputs.conditions import axes_in
from castplan.inputs.interface import Interface
from castplan.inputs.sizes import Sizes
from castplan.models.checkpoints import NoTokenizerError, checkpoint_of, without_subfolder
from castplan.programs.generation import DECODER, GENERATE, Continued, Layout, as_steps
from castplan.programs.program import Inputs, Probe


class GenerationProgram(EpisodicProgram):
    """Its episodes are generations, and their reference is what the model's own `generate()` gave."""

    def __init__(self, calls: JoinedProgram, model: Any, layout: Layout, other_lengths: Sequence[Continued]) -> None:
        decoder, places = calls.programs[DECODER].graph, calls.parts[DECODER].values
        names = {value.name: places[number] for number, value in enumerate(decoder.values)}
        cache = tuple((names[f"past[{n}]"], places[present]) for n, present in enumerate(decoder.outputs[1:]))
        calls.graph = replace(calls.graph, cache=cache)
        super().__init__(calls)
        self.model, self._joined, self._layout, self._other_lengths = model, calls, layout, other_lengths

    @property
    def entries(self) -> Sequence[str]:
        return (GENERATE,)

    def entry_of(self, inputs: Any) -> str:
        return GENERATE

    def reference(self, inputs: Any) -> Any:
        return as_steps(inputs.run.logits)

    def with_gradients(self, inputs: Any, probe: Probe) -> Any:
        return inputs.in_one_call(partial(self._joined.with_gradients, probe=probe))

    def converted(self, edits: Edits, example: Inputs, outputs: Any) -> Generating:
        methods = self._joined.converted(edits, example, outputs)
        sources = {name: _for_a_folder(source) for name, source in methods.sources.items()}
        return Generating(methods.module, sources, self._layout, self._origin, self._other_lengths)

    def size_limits(self) -> list[str]:
        """Limits on what one call passes to the next are left out, since they say nothing to someone who generates."""
        interfaces = (program.interface for program in self._joined.programs.values())
        limits = (limit for interface in interfaces for limit in _without_caches(interface).size_limits())
        return [limit for limit in limits if not any(name in limit for name in (HIDDEN_STATES, "must equal"))]

    @cached_property
    def _origin(self) -> Origin:
        config, settings = copy.deepcopy(self.model.config), self.model.generation_config
        # Optimum chooses its class by the first, and the dtype of its inputs and caches by the second.
        config.architectures, config.dtype, config.use_cache = [type(self.model).__name__], torch.float32, True
        files = {"config.json": config.to_json_string(), "generation_config.json": settings.to_json_string()}
        ends = [] if settings.eos_token_id is None else settings.eos_token_id
        ends = [ends] if isinstance(ends, int) else list(ends)
        with tolerating("No checkpoint is known to be the model's, so a folder gets no tokenizer.", NoTokenizerError):
            checkpoint = without_subfolder(checkpoint_of(self.model))
            # The working folder may change before the result is saved.
            is_local = os.path.isdir(checkpoint.location)
            location = os.path.abspath(checkpoint.location) if is_local else checkpoint.location
            return Origin(location, checkpoint.revision, files, ends)
        return Origin("", None, files, ends)


def _without_caches(interface: Interface) -> Interface:
    """Describing a condition is slow, and each layer's cache has some."""
    names = interface.names
    kept = (part for part in interface.sizes.conditions if not any("[" in names[index] for index, _ in axes_in(part)))
    return replace(interface, sizes=Sizes(kept))


def _for_a_folder(source: Exportable) -> Exportable:
    """A file must state the heads of its cache, even if there is only one."""
    caches = (number for number, name in enumerate(source.interface.names) if name.endswith("]"))
    return replace(source, fixed_axes=[(number, 1) for number in caches], is_for_a_folder=True)
