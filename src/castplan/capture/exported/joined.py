"""Several captured entries of one model, as one program with one plan."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import nn

from castplan.capture.exported.lowering import Lowered, unique_bytes
from castplan.capture.exported.program import CapturedProgram
from castplan.core.edits import Edits
from castplan.core.joining import Part, joined
from castplan.core.plan import Fingerprints
from castplan.fx.methods import ConvertedMethods
from castplan.fx.module import Parts
from castplan.fx.portable import Exportable
from castplan.inputs.samples import Batch
from castplan.inputs.spool import Mapped
from castplan.models.python_model import fingerprints_of
from castplan.process._compat import pytree
from castplan.programs.program import Call, Captured, Inputs, OpFailure, Probe, Run, chosen_entry


def join(entries: Mapping[str, Captured]) -> Captured:
    programs: Any = {name: entry.program for name, entry in entries.items()}
    program = JoinedProgram(programs, {name: entry.example for name, entry in entries.items()})
    calls = [(name, number) for name, entry in entries.items() for number in range(len(entry.batches))]
    batches = Mapped(lambda call: [call[0], *entries[call[0]].batches[call[1]]], calls)
    return Captured(program, batches, batches[0])


class JoinedProgram:
    """Implements `Program`. Inputs are an entry's name, and then the inputs of that entry's own program."""

    is_torch = True

    def __init__(self, programs: Mapping[str, CapturedProgram], examples: Mapping[str, Inputs]) -> None:
        self.programs, self._examples, self.entries = programs, examples, tuple(programs)
        self.graph, parts = joined([program.graph for program in programs.values()])
        self.parts = dict(zip(programs, parts, strict=True))
        self.device = programs[self.entries[0]].device
        self.notes = list(dict.fromkeys(note for program in programs.values() for note in program.notes))
        written = {weight.names[0] for program in programs.values() for weight in program.written_weights}
        for program in programs.values():
            program.expect_writes_to(written)

    @cached_property
    def fingerprints(self) -> Fingerprints:
        return fingerprints_of(self.programs[self.entries[0]].parameters, self.graph)

    @cached_property
    def layers(self) -> Collection[int]:
        return {self.parts[name].ops[op] for name, program in self.programs.items() for op in program.layers}

    @cached_property
    def encodable(self) -> Collection[int]:
        return {self.parts[name].ops[op] for name, program in self.programs.items() for op in program.encodable}

    def entry_of(self, inputs: Inputs) -> str:
        return inputs[0]

    def positions(self, inputs: Inputs) -> Mapping[str, Any]:
        return pytree.tree_map(lambda place: place + 1, self.programs[inputs[0]].positions(inputs[1:]))

    def admit(self, inputs: Inputs) -> None:
        self.programs[inputs[0]].admit(inputs[1:])

    def in_turn(self, entry: str) -> AbstractContextManager[None]:
        return self.programs[entry].in_turn()

    def observe(self, inputs: Inputs, probe: Probe | None = None) -> Any:
        part = self.parts[inputs[0]]
        with _numbered_as_joined(part):
            return self.programs[inputs[0]].observe(inputs[1:], probe and _Renumbering(probe, part))

    def with_gradients(self, inputs: Inputs, probe: Probe) -> Any:
        return self.programs[inputs[0]].with_gradients(inputs[1:], _Renumbering(probe, self.parts[inputs[0]]))

    def reference(self, inputs: Inputs) -> Any:
        return self.programs[inputs[0]].reference(inputs[1:])

    def runner(self, edits: Edits, emulate: bool, probe: Probe | None = None) -> Run:
        @cache
        def runner_for(name: str) -> Run:
            part = self.parts[name]
            return self.programs[name].runner(part.edits(edits), emulate, probe and _Renumbering(probe, part))

        def run(inputs: Inputs, trial_batch: int | None) -> Any:
            with _numbered_as_joined(self.parts[inputs[0]]):
                return runner_for(inputs[0])(inputs[1:], trial_batch)

        return run

    def build(self, edits: Edits) -> ConvertedMethods:
        derived, methods = _Derived(), {}
        for name, program in self.programs.items():
            own = self.parts[name].edits(edits)
            lowered = program.lowered(own)
            methods[name] = derived.shared(program.parts(own, lowered), lowered)
        return ConvertedMethods(methods)

    def converted(self, edits: Edits, example: Inputs, outputs: Any) -> "ExportableMethods":
        module = self.build(edits)
        sources = {
            name: program.exportable(module.converted_methods[name], self._examples[name], self._outputs[name])
            for name, program in self.programs.items()
        }
        return ExportableMethods(module, sources)

    def call(self, module: nn.Module, inputs: Inputs) -> Callable[[], Any]:
        methods: Any = module.converted_methods
        return self.programs[inputs[0]].call(methods[inputs[0]], inputs[1:])

    def size_limits(self) -> list[str]:
        return [f"{limit}, in {name}" for name, program in self.programs.items() for limit in program.size_limits()]

    def original(self, borrows_weights: bool = False) -> nn.Module | None:
        return None

    def forget_trials(self) -> None:
        for program in self.programs.values():
            program.forget_trials()

    def weight_bytes(self, edits: Edits | None) -> int:
        if edits is None:
            return unique_bytes(
                [(weight, weight.tensor.dtype) for own in self.programs.values() for weight in own.weights]
            )
        lowered = [program.lowered(self.parts[name].edits(edits)) for name, program in self.programs.items()]
        weights = {
            weight.recipe or weight.names: (weight, dtype) for method in lowered for weight, dtype in method.weights
        }
        packs = {pack.recipe: pack.weight.nbytes for method in lowered for pack in method.packs}
        return unique_bytes(list(weights.values())) + sum(packs.values())

    @cached_property
    def _outputs(self) -> dict[str, Any]:
        return {name: program.observe(self._examples[name]) for name, program in self.programs.items()}


@dataclass(frozen=True)
class ExportableMethods:
    """The converted methods, each of which is saved alone. It implements `Converted`."""

    module: ConvertedMethods
    sources: Mapping[str, Exportable]

    @property
    def device(self) -> torch.device:
        return next(iter(self.sources.values())).device

    def source_for(self, format: str, method: str | None = None) -> Exportable:
        name = chosen_entry(list(self.sources), method)
        source, others = self.sources[name], [other for other in self.sources if other != name]
        return _OneMethod(
            source.module, source.initial_state, source.example, source.outputs, source.had_cache, name, others
        )


@dataclass(frozen=True)
class _OneMethod(Exportable):
    name: str = "forward"
    others: Sequence[str] = ()

    def call(self, inputs: Inputs) -> tuple[str, Batch] | None:
        return super().call(inputs[1:]) if inputs[0] == self.name else None

    def notes(self) -> list[str]:
        alone = f"The file holds {self.name} alone. Save {', '.join(self.others)} with method=."
        return [*([alone] if self.others else []), *super().notes()]


class _Derived:
    """Gives folded and packed weights names that are equal, across entries, exactly where their contents are."""

    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._packs: dict[str, nn.Module] = {}

    def shared(self, parts: Parts, lowered: Lowered) -> Parts:
        weights = [
            replace(weight, names=(self._name(weight.recipe, weight.names[0]),)) if weight.recipe else weight
            for weight in parts.weights
        ]
        pairs = zip(lowered.packs, parts.packs, strict=True)
        packs = [(self._name(pack.recipe, name), prepared) for pack, (name, prepared) in pairs]
        return parts._replace(
            weights=weights, packs=[(name, self._packs.setdefault(name, pack)) for name, pack in packs]
        )

    def _name(self, recipe: str, wanted: str) -> str:
        while recipe not in self._names and wanted in self._names.values():
            wanted += "_"
        return self._names.setdefault(recipe, wanted)


class _Renumbering(Probe):
    def __init__(self, probe: Probe, part: Part) -> None:
        self._probe, self._part = probe, part

    def on_inputs(self, inputs: Mapping[str, Any]) -> None:
        self._probe.on_inputs(inputs)

    def on_value(self, value: int, tensor: torch.Tensor) -> None:
        self._probe.on_value(self._part.values[value], tensor)

    def on_op(self, op: int, call: Call) -> None:
        self._probe.on_op(self._part.ops[op], call)


@contextmanager
def _numbered_as_joined(part: Part) -> Iterator[None]:
    try:
        yield
    except OpFailure as failure:
        failure.op = None if failure.op is None else part.ops[failure.op]
        raise
