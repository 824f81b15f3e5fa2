"""What tuning needs from any frontend."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import torch

from castplan.base.errors import CastplanError, figure, summary
from castplan.core.edits import Edits
from castplan.core.graph import Graph
from castplan.core.plan import Fingerprints
from castplan.inputs.samples import Batch

Inputs = Sequence[Any]  # One batch, flattened by the program's interface.
# A run gives the outputs in the model's own structure. If it is also given the number of the batch, it is a trial,
# which may reuse work that an earlier trial did on that batch.
Run = Callable[[Inputs, int | None], Any]


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    flops: int | None = None  # It is given by a frontend whose ops are not torch's.
    layer: Any = None  # So is this, for an op that is one.


class Probe:
    """Watches a run."""

    is_timing = False  # Whether it needs an episode's calls as they are really made, one for each step.

    def on_inputs(self, inputs: Mapping[str, Any]) -> None:
        """Called before each call in FP32, with its flat inputs by name."""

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


def graph_differs(error: float, batch: int | None = None) -> CastplanError:
    where = f" on batch {batch}" if batch else ""
    return CastplanError(
        f"The captured graph does not compute what the model does{where} (error {figure(error)} in FP32). The model "
        "may use NumPy or Python random numbers, keep state in a global, or act differently while it is exported. "
        "Move that step out of forward, or write it with torch operations.",
        batch=batch,
    )


def chosen_entry(entries: Sequence[str], method: str | None) -> str:
    """The entry for a file that holds only one."""
    if method is None and ("forward" in entries or len(entries) == 1):
        return "forward" if "forward" in entries else entries[0]
    if method is None or method not in entries:
        problem = "A file holds one method" if method is None else f'The result has no method "{method}"'
        raise CastplanError(
            f"{problem}. Its methods are: {', '.join(entries)}. Name one in method=, or convert with "
            "methods={name: samples} to add one."
        )
    return method


class FileSource(Protocol):
    """What an exporter starts from. Each format knows the class that it gets."""

    plays_episodes: ClassVar[bool]  # Whether its runtime takes a whole episode as one call.

    @property
    def module(self) -> torch.nn.Module: ...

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

    def source_for(self, format: str, method: str | None = None) -> FileSource:
        """`method` is the entry that the file is to hold, if the user names one."""


class Program(Protocol):
    """A captured model. Every run starts from the same state and the same random seed."""

    graph: Graph
    device: torch.device
    notes: list[str]
    is_torch: bool  # Whether torch runs it, so that torch's kernels say something about its speed.

    @property
    def fingerprints(self) -> Fingerprints: ...

    @property
    def entries(self) -> Sequence[str]:
        """The methods of the model that the graph covers."""

    @property
    def layers(self) -> Collection[int]:
        """The ops that a kernel could take over."""

    @property
    def encodable(self) -> Collection[int]:
        """The layers and lookups that it can run on integer weights."""

    def entry_of(self, inputs: Inputs) -> str: ...

    def observe(self, inputs: Inputs, probe: Probe | None = None) -> Any:
        """Run the graph in FP32, and give its outputs."""

    def reference(self, inputs: Inputs) -> Any:
        """Run the user's own model in FP32, and give its outputs."""

    def runner(self, edits: Edits, emulate: bool, probe: Probe | None = None) -> Run:
        """With `emulate`, low matmuls, convolutions and attention use FP32 kernels and round the result.

        `probe` is shown the results of ops only.
        """

    def build(self, edits: Edits) -> torch.nn.Module:
        """A module that has the edits in place, and shares no memory with the original."""

    def converted(self, edits: Edits, example: Inputs, outputs: Any) -> Converted:
        """`outputs` is any result of the model, to show the structure."""

    def call(self, module: torch.nn.Module, inputs: Inputs) -> Callable[[], Any]:
        """Binds a rewritten module, or the original, to a copy of these inputs."""

    def size_limits(self) -> list[str]: ...

    def original(self, borrows_weights: bool = False) -> torch.nn.Module | None:
        """A copy of the Python model that was captured, if there is one and it can be copied.

        One that is only to be timed may borrow the weights that no call writes to.
        """

    def weight_bytes(self, edits: Edits | None) -> int:
        """The size of the weights that the graph reads, with these edits or in FP32."""

    def forget_trials(self) -> None:
        """Drops the low weights and the values that were kept for later trials. A module may hold those weights."""


@runtime_checkable
class Differentiable(Protocol):
    def with_gradients(self, inputs: Inputs, probe: Probe) -> Any:
        """Like `observe`, but every float value needs a gradient. It raises RuntimeError if the graph has none."""


class CallProgram(Program, Protocol):
    """A program for single calls, from which episodes can be made."""

    def positions(self, inputs: Inputs) -> Mapping[str, Any]:
        """Each argument by its name, with the places of its leaves among the leaves of `inputs`."""

    def admit(self, inputs: Inputs) -> None:
        """Raises an error for inputs that the graph is not valid for."""

    def in_turn(self, entry: str) -> AbstractContextManager[None]:
        """Inside this block, each run sees the state that the one before it left. They must be runs of one kind."""


@dataclass(frozen=True)
class Captured:
    program: Program
    batches: Sequence[Inputs]
    example: Inputs  # It has the sizes that the graph was traced with.
    metric: tuple[str, str] | None = None  # A metric that suits the model better than "auto", and a note that says so.
