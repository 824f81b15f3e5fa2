"""Runs the samples through a file, in one runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from castplan.api.checking.matching import Named, match_inputs
from castplan.base.errors import CastplanError
from castplan.base.log import caught, tolerating
from castplan.frontends.capture import load
from castplan.metrics.outputs import difference
from castplan.runtimes.table import Runtime, Session
from castplan.runtimes.worker import RunError, Worker
from castplan.torchlib.samples import Batch


@dataclass(frozen=True)
class Ran:
    session: Session  # It is still open.
    calls: Sequence[Batch]  # Each batch as the file took it.
    outputs: Sequence[Any]


def run_file(path: Path, runtime: Runtime, worker: Worker, batches: Sequence[Named], notes: set[str]) -> Ran:
    session = _open(path, runtime, worker, notes, stateful=False)
    try:
        ran = _run_batches(session, batches, notes)
        if runtime.is_torch and difference(ran.outputs[0], session.run(ran.calls[0])):
            # The file has state, and the reference starts afresh for each batch.
            session.close()
            ran = _run_calls(_open(path, runtime, worker, notes, stateful=True), ran.calls)
    except RunError as error:
        raise CastplanError(
            f"{path} does not run on these samples {runtime.how} ({error}). Check that it was made from this model, "
            "for these sizes and for a device that this machine has."
        ) from error
    return ran


def _open(path: Path, runtime: Runtime, worker: Worker, notes: set[str], stateful: bool) -> Session:
    options = {"check_inputs": True, "stateful": stateful}
    try:
        return runtime.open(path, options, worker)
    except RunError as error:
        if runtime.is_torch:  # The model's own code may have registered an operator or a class that the file needs.
            with tolerating("The file does not load in this process either", RunError):
                session = runtime.open(path, options, Worker(in_process=True))
                notes.add(f"The file was run in this process, because a fresh one cannot load it ({error}).")
                return session
        if runtime.name in ("torch_export", "torchscript"):
            load(path)  # The frontends recognise the common mistakes, such as a file that holds only weights.
        raise CastplanError(
            f"Cannot load {path} ({error}). Check that any file of weights is beside it. Compiled code needs the "
            "version of the runtime and the kind of processor that it was compiled for."
        ) from error


def _run_batches(session: Session, batches: Sequence[Named], notes: set[str]) -> Ran:
    declared = session.inputs
    if declared is None:
        notes.add(f"The library names no inputs, so it got {', '.join(name for name, _ in batches[0])}, in that order.")
        calls = [session.arrange([tensor for _, tensor in given]) for given in batches]
    else:
        calls = [session.arrange(match_inputs(declared, given, notes)) for given in batches]
    try:
        return _run_calls(session, calls)
    except RunError:
        if any(each.dtype for each in declared or ()) or not any(x.is_floating_point() for x in calls[0].tensors()):
            raise
        caught("The file declares no dtypes and refuses float32, so the low dtypes are tried")
        for dtype in (torch.float16, torch.bfloat16):
            with tolerating(f"The file refuses {dtype} too", RunError):
                ran = _run_calls(session, [call.map(partial(_lowered, dtype)) for call in calls])
                notes.add(f"The file refuses float32 inputs, so they were cast to {str(dtype).removeprefix('torch.')}.")
                return ran
        raise


def _run_calls(session: Session, calls: Sequence[Batch]) -> Ran:
    return Ran(session, calls, [session.run(call) for call in calls])


def _lowered(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
