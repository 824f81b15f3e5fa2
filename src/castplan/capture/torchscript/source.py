"""What the exporters get from a converted TorchScript model."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from castplan.base.errors import CastplanError
from castplan.capture.entries import method_entry
from castplan.capture.exported.capture import capture_as_it_is
from castplan.capture.torchscript import _compat, ir
from castplan.capture.torchscript.frozen import Path, restore
from castplan.capture.torchscript.interpret import interpreted
from castplan.fx.portable import Exportable
from castplan.inputs.samples import Batch
from castplan.programs.program import FileSource, Inputs, chosen_entry

_TORCH_LIBRARIES = ("aten", "prim", "quantized")


@dataclass(frozen=True)
class ExportableScript:
    """A converted ScriptModule that can be saved. It implements `Converted` and `FileSource`."""

    module: torch.jit.ScriptModule
    initial_state: Mapping[Path, Any]
    examples: Mapping[str, Inputs]  # One call of each method that had samples.
    device: torch.device
    _exported: dict[str, Exportable] = field(default_factory=dict)
    plays_episodes: ClassVar[bool] = False

    @property
    def is_stateful(self) -> bool:
        return bool(self.initial_state)

    def source_for(self, format: str, method: str | None = None) -> FileSource:
        """A TorchScript file holds all the methods, whichever is named."""
        if format == "torchscript" and method is None:
            return self
        name = chosen_entry(list(self.examples), method)
        if format == "torchscript":
            return self
        try:
            if name not in self._exported:
                self._exported[name] = self._export(name)
            return self._exported[name]
        except CastplanError as error:
            # The interpreter's own error says more.
            cause = error.__cause__ if isinstance(error.__cause__, CastplanError) else error
            raise CastplanError(
                f"The {format} format cannot hold this TorchScript model. {cause} Save it as .pt, which can."
            ) from error

    def call(self, inputs: Inputs) -> tuple[str, Batch]:
        return inputs[0], Batch(tuple(inputs[1:]), {})

    def notes(self) -> list[str]:
        return []

    def other_sizes(self) -> list[tuple[Batch, Any]]:
        return []  # The file is this very module.

    def flattening(self) -> list[str]:
        return []

    def scripted(self) -> torch.jit.ScriptModule:
        """The module, with the state that the model had when it was converted."""
        if not self.is_stateful:
            return self.module
        twin = copy.deepcopy(self.module)
        restore(_compat.unwrapped(twin), self.initial_state)
        return twin

    def custom_operators(self) -> list[str]:
        graphs = (method.graph for method in _compat.methods_of(_compat.unwrapped(self.module)).values())
        kinds = {node.kind() for graph in graphs for node in ir.nodes_of(graph)}
        return sorted(kind for kind in kinds if kind.partition("::")[0] not in _TORCH_LIBRARIES)

    def _export(self, method: str) -> Exportable:
        module = method_entry(interpreted(self.scripted(), method), method, None)
        source = capture_as_it_is(module, Batch(tuple(self.examples[method][1:]), {}), self.device)
        others = [name for name in _compat.method_names(self.module) if name != method and not name.startswith("_")]
        return _FromScript(**vars(source), method=method, others=others)


@dataclass(frozen=True)
class _FromScript(Exportable):
    method: str = "forward"
    others: list[str] = field(default_factory=list)

    def call(self, inputs: Inputs) -> tuple[str, Batch] | None:
        if inputs[0] != self.method:
            return None
        try:
            return super().call(self.interface.flatten(inputs[1:], {}))
        except CastplanError as error:
            raise CastplanError(f"The samples do not fit one exported graph. {error} Or save it as .pt.") from error

    def notes(self) -> list[str]:
        notes = [f"The file holds {self.method} alone, without {', '.join(self.others)}."] if self.others else []
        if limits := self.interface.size_limits():
            notes.append(f"The file has limits on sizes. {'; '.join(limits)}.")
        return notes + super().notes()
