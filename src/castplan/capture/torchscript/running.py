"""Runs a method's graph in TorchScript's own interpreter, with probes."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import PureWindowsPath
from typing import Any

import torch

from castplan.base.errors import CastplanError, summary
from castplan.capture.torchscript import _compat, ir
from castplan.capture.torchscript._compat import Graph, Node, Value
from castplan.capture.torchscript.frozen import Frozen
from castplan.models.python_model import is_torch_file
from castplan.process._compat import pytree
from castplan.process.state import seeded
from castplan.programs.program import Inputs, OpFailure

Seen = Mapping[Value, set[tuple[torch.dtype, bool]]]  # Each tensor's dtypes, and whether it had no dimensions.


class Runnable:
    """A graph as a function. Its inputs are the method's name and then its arguments."""

    def __init__(self, frozen: Frozen, graph: Graph, probes: ir.Probes, device: torch.device) -> None:
        self._frozen, self._probes, self._device = frozen, probes, device
        self._function = _compat.function_of(graph)

    def __call__(self, inputs: Inputs, blamed: Callable[[], int | None] = lambda: None) -> Any:
        self._frozen.start_run()
        arguments = pytree.tree_map_only(torch.Tensor, torch.clone, tuple(inputs[1:]))
        with seeded(self._device), _compat.listening(self._probes.listeners), _compat.unoptimised():
            try:
                return self._function(self._frozen.module, *arguments)
            except (RuntimeError, torch.jit.Error) as error:
                raise failure_of(error, blamed()) from error


def failure_of(error: Exception, op: int | None = None) -> OpFailure:
    """TorchScript puts a whole traceback in the message, and the cause on its last line."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', str(error))
    own = [frame for frame in frames if not is_torch_file(frame[0])] or frames
    source = f"{PureWindowsPath(own[-1][0]).name}:{own[-1][1]}" if own else ""
    cause = (str(error).strip().splitlines() or [""])[-1].removeprefix("RuntimeError: ")
    return OpFailure(RuntimeError(cause), op, source)


def watch_values(graph: Graph, probes: ir.Probes, listeners: Mapping[Value, Callable[[Any], None]]) -> None:
    """A value that may be unset is watched where it is used instead."""
    after, unset = ir.successors(graph), ir.maybe_unset(graph)
    for value, listener in listeners.items():
        for point in _real_uses(graph, value) if value in unset else [after[value]]:
            probes.add(point, value, listener)


def _real_uses(graph: Graph, value: Value) -> list[Node]:
    users = (use.user for use in value.uses())
    return [user for user in users if user.kind() not in ("prim::Return", ir.LOOP) or user == graph.return_node()]


def survey(
    frozen: Frozen, methods: Iterable[str], batches: Sequence[Inputs], turns: Sequence[int], device: torch.device
) -> Seen:
    """TorchScript's values carry no dtypes, so run the samples and look. `turns` are the lengths of the streams."""
    seen: dict[Value, set[tuple[torch.dtype, bool]]] = defaultdict(set)

    def note(value: Value, tensor: torch.Tensor | float | None) -> None:
        if not isinstance(tensor, torch.Tensor):  # A traced size arrives as a number, an undefined tensor as None.
            tensor = torch.tensor(0, dtype=torch.float64 if isinstance(tensor, float) else torch.int64)
        seen[value].add((tensor.dtype, tensor.dim() == 0))

    runnables = {}
    for method in methods:
        graph, copies = ir.copy_of(frozen.graphs[method])
        probes = ir.Probes(graph)
        tensors = filter(ir.is_tensor, ir.values_of(frozen.graphs[method]))
        watch_values(graph, probes, {copies[value]: partial(note, value) for value in tensors})
        runnables[method] = Runnable(frozen, graph, probes, device)
    numbered = enumerate(batches, 1)
    for length in turns:
        with frozen.in_turn():
            for number, inputs in islice(numbered, length):
                _run_sample(runnables[inputs[0]], inputs, number)
    return dict(seen)


def _run_sample(runnable: Runnable, inputs: Inputs, number: int) -> None:
    try:
        runnable(inputs)
    except OpFailure as failure:
        cause, detail = failure.__cause__, f", at {failure.source} ({failure})"
        if cause and "Expected a value of type" in str(cause):
            detail = f" ({summary(cause)})"
        raise CastplanError(
            f"The FP32 model itself fails on batch {number}{detail}. Check that batch's shapes and dtypes, and "
            "the order of the arguments.",
            batch=number,
        ) from cause
