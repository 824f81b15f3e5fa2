"""What the formats get from a converted ONNX model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from castplan.base.errors import CastplanError
from castplan.inputs.samples import Batch
from castplan.programs.program import Inputs, chosen_entry

FORMATS = ("onnx", "openvino")


@dataclass(frozen=True)
class OnnxSource:
    """It implements `Converted` and `FileSource` of `programs.program`."""

    module: torch.nn.Module
    model: Any  # An `onnx_ir.Model`, which must not be changed.
    names: Sequence[str]  # Of the inputs that a call gives.
    feeds: Callable[[Inputs], list[Any]]
    files: Sequence[Path]  # Those that it was read from: the model, and then its data.
    device: ClassVar[torch.device] = torch.device("cpu")
    is_stateful: ClassVar[bool] = False
    plays_episodes: ClassVar[bool] = False

    def source_for(self, format: str, method: str | None = None) -> "OnnxSource":
        chosen_entry(["forward"], method)
        if format not in FORMATS:
            raise CastplanError(f"An ONNX model saves as .onnx or .xml, not as {format}, which needs the torch model.")
        return self

    def call(self, inputs: Inputs) -> tuple[str, Batch]:
        """An input that has a default is given by its name."""
        given = dict(zip(self.names, self.feeds(inputs), strict=True))
        defaults = {name: given.pop(name) for name in self.names if name in self.model.graph.initializers}
        return "forward", Batch(tuple(given.values()), defaults)

    def other_sizes(self) -> list[tuple[Batch, Any]]:
        return []  # No exporter comes between this model and its file.

    def notes(self) -> list[str]:
        return []

    def flattening(self) -> list[str]:
        return []
