"""What the exporters get from a converted TorchScript model."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from castplan.base.errors import CastplanError
from castplan.frontends.exported.capture import capture_as_it_is
from castplan.frontends.torchscript import _compat, ir
from castplan.frontends.torchscript.frozen import Path, restore
from castplan.frontends.torchscript.interpret import interpreted
from castplan.fx.portable import Exportable
from castplan.torchlib.program import FileSource, Inputs
from castplan.torchlib.samples import Batch

_TORCH_LIBRARIES = ("aten", "prim", "quantized")


@dataclass(frozen=True)
class ExportableScript:
    """It implements `Converted` and `FileSource` of `torchlib.program`."""

    module: torch.jit.ScriptModule
    initial_state: Mapping[Path, Any]
    example: Inputs
    device: torch.device

    @property
    def is_stateful(self) -> bool:
        return bool(self.initial_state)

    def source_for(self, format: str) -> FileSource:
        if format == "torchscript":
            return self
        try:
            return self._exported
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
        """With the state that the model had when it was converted."""
        if not self.is_stateful:
            return self.module
        twin = copy.deepcopy(self.module)
        restore(_compat.unwrapped(twin), self.initial_state)
        return twin

    def custom_operators(self) -> list[str]:
        graphs = (method.graph for method in _compat.methods_of(_compat.unwrapped(self.module)).values())
        kinds = {node.kind() for graph in graphs for node in ir.nodes_of(graph)}
        return sorted(kind for kind in kinds if kind.partition("::")[0] not in _TORCH_LIBRARIES)

    @cached_property
    def _exported(self) -> Exportable:
        if self.example[0] != "forward":
            raise CastplanError("It holds forward alone, and forward had no samples.")
        source = capture_as_it_is(interpreted(self.scripted()), Batch(tuple(self.example[1:]), {}), self.device)
        others = [name for name in _compat.method_names(self.module) if name != "forward" and not name.startswith("_")]
        return _FromScript(**vars(source), others=others)


@dataclass(frozen=True)
class _FromScript(Exportable):
    others: list[str] = field(default_factory=list)

    def call(self, inputs: Inputs) -> tuple[str, Batch] | None:
        if inputs[0] != "forward":
            return None
        try:
            return super().call(self.interface.flatten(inputs[1:], {}))
        except CastplanError as error:
            raise CastplanError(f"The samples do not fit one exported graph. {error} Or save it as .pt.") from error

    def notes(self) -> list[str]:
        notes = [f"The file holds forward alone, without {', '.join(self.others)}."] if self.others else []
        if limits := self.interface.size_limits():
            notes.append(f"The file has limits on sizes. {'; '.join(limits)}.")
        return notes + super().notes()
