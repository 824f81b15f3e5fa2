"""What tuning needs from any frontend."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from castplan.errors import summary
from castplan.frontends.interface import Interface
from castplan.planning.graph import Graph
from castplan.planning.plan import Fingerprints, Plan

Inputs = Sequence[Any]  # one batch, flattened by the program's interface
Run = Callable[[Inputs], Any]  # gives the outputs in the model's own structure


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Probe:
    """Watches an FP32 run."""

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


class Program(Protocol):
    """A captured model. Every run starts from the same state and the same random seed."""

    graph: Graph
    interface: Interface
    device: torch.device
    notes: list[str]

    @property
    def fingerprints(self) -> Fingerprints: ...

    @property
    def packable(self) -> Collection[int]:
        """The ops that could use packed float16 weights here."""

    def run_fp32(self, inputs: Inputs, probe: Probe | None = None) -> Any: ...

    def runner(self, plan: Plan, emulate: bool) -> Run:
        """With `emulate`, low matmuls, convolutions and attention use FP32 kernels and round the result."""

    def packed_kernel(self, op: int, call: Call) -> Callable[[], Any]:
        """The same call, with packed weights."""

    def rewrite(self, plan: Plan) -> torch.nn.Module: ...

    def original(self) -> torch.nn.Module | None:
        """A copy of the Python model that was captured, if there is one and it can be copied."""

    def weight_bytes(self, plan: Plan | None) -> int:
        """The size of the weights that the graph reads, under `plan` or in FP32."""
