"""What tuning needs from any frontend."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from castplan.base.errors import summary
from castplan.planning.graph import Graph
from castplan.planning.plan import Fingerprints, Plan
from castplan.torchlib.samples import Batch

Inputs = Sequence[Any]  # one batch, flattened by the program's interface
Run = Callable[[Inputs], Any]  # gives the outputs in the model's own structure


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Probe:
    """Watches a run."""

    def on_value(self, value: int, tensor: torch.Tensor) -> None:
        """Called each time a value of the graph is made."""

    def on_op(self, op: int, call: Call) -> None:
        """Called each time an op of the graph has run."""


class OpFailure(Exception):
    """A run raised an error. The message is that error's summary."""

    def __init__(self, error: Exception, op: int | None, source: str) -> None:
        super().__init__(summary(error))
        self.op = op
        self.source = source or "an op with no source line"


class FileSource(Protocol):
    """What an exporter starts from. Each format knows the class that it gets."""

    @property
    def device(self) -> torch.device: ...

    @property
    def is_stateful(self) -> bool: ...

    def call(self, inputs: Inputs) -> tuple[str, Batch] | None:
        """The method and the arguments with which the file is called, or None if it has no such method."""

    def other_sizes(self) -> list[tuple[Batch, Any]]:
        """Inputs of sizes that the samples may lack, each with the converted module's outputs."""

    def notes(self) -> list[str]:
        """How the file differs from the module."""

    def flattening(self) -> list[str]:
        """Which of the model's own container classes become plain ones, in a format that has containers."""


class Converted(Protocol):
    """A rewritten model. It holds nothing of the FP32 one."""

    @property
    def module(self) -> torch.nn.Module: ...

    @property
    def device(self) -> torch.device: ...

    def source_for(self, format: str) -> FileSource: ...


class Program(Protocol):
    """A captured model. Every run starts from the same state and the same random seed."""

    graph: Graph
    device: torch.device
    notes: list[str]

    @property
    def fingerprints(self) -> Fingerprints: ...

    @property
    def packable(self) -> Collection[int]:
        """The ops that could use packed float16 weights here."""

    @property
    def prepackable(self) -> Collection[int]:
        """The ops whose weights could be laid out in advance, in whichever dtype they run."""

    def run_fp32(self, inputs: Inputs, probe: Probe | None = None) -> Any: ...

    def runner(self, plan: Plan, emulate: bool, probe: Probe | None = None, is_trial: bool = False) -> Run:
        """With `emulate`, low matmuls, convolutions and attention use FP32 kernels and round the result.

        `probe` is shown the results of ops only. A trial may reuse work that an earlier one did on the same object
        of inputs, so the caller must keep that alive.
        """

    def packed_kernel(self, op: int, call: Call) -> Callable[[], Any]:
        """The same call, with packed weights."""

    def prepacked_kernel(self, call: Call, dtype: torch.dtype) -> Callable[[], Any]:
        """The same call in this dtype, with prepacked weights. Raises RuntimeError if there is no such kernel."""

    def rewrite(self, plan: Plan) -> torch.nn.Module: ...

    def converted(self, plan: Plan, example: Inputs, outputs: Any) -> Converted:
        """`outputs` is any result of the model, to show the structure."""

    def call(self, module: torch.nn.Module, inputs: Inputs) -> Callable[[], Any]:
        """Binds a rewritten module, or the original, to a copy of these inputs."""

    def size_limits(self) -> list[str]: ...

    def original(self) -> torch.nn.Module | None:
        """A copy of the Python model that was captured, if there is one and it can be copied."""

    def weight_bytes(self, plan: Plan | None) -> int:
        """The size of the weights that the graph reads, under `plan` or in FP32."""


@dataclass(frozen=True)
class Captured:
    program: Program
    batches: Sequence[Inputs]
    example: Inputs  # has the sizes that the graph was traced with
