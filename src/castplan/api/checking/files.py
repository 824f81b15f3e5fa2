"""Runs samples through a file, in one runtime."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from castplan.api.checking.matching import Named, flat_inputs, match_inputs
from castplan.backends.runtimes import Runtime, Session
from castplan.base.errors import CastplanError
from castplan.base.log import caught, tolerating
from castplan.capture.model import load
from castplan.fx.stateless import state_names
from castplan.inputs.samples import Batch
from castplan.metrics.outputs import difference
from castplan.worker.process import RunError, Worker


class OpenFile:
    """It keeps only its first call, so the number of batches costs no memory."""

    def __init__(
        self,
        path: Path,
        runtime: Runtime,
        device: torch.device,
        worker: Worker,
        notes: set[str],
        method: str,
        stateful: bool,
    ) -> None:
        """With `stateful`, each run starts from the saved state, unless it continues a stream."""
        # Torch's files name their own device. Other runtimes are asked for the one that the model is on.
        self._where = {"method": method} if runtime.is_torch else {"device": str(device), "require_device": True}
        self._path, self._runtime, self._worker, self._notes = path, runtime, worker, notes
        self.session = self._open(stateful)
        self._declared, self._settings = self.session.inputs, self.session.settings()
        self.as_read: Callable[[Mapping[str, Any], Any], Any] | None = None  # What a library makes of its outputs.
        self._float_dtype: torch.dtype | None = None  # What a file that refuses float32 takes instead.
        self._first: tuple[Batch, Any] | None = None  # A call, and its outputs.
        self._state: dict[str, torch.Tensor] = {}  # The model's buffers that the file takes as inputs.
        self._last_state: dict[str, torch.Tensor] = {}  # Those buffers, as the last run left them.

    def offer_state(self, buffers: Mapping[str, torch.Tensor]) -> None:
        """A format that holds no state takes the model's buffers, under their names."""
        plain = state_names(buffers)
        prefixed = state_names(buffers, taken=plain.values())  # An argument or an output may have had the plain name.
        known = {name: buffers[buffer] for names in (prefixed, plain) for buffer, name in names.items()}
        self._state = {port.name: known[port.name] for port in self._declared or () if port.name in known}

    @property
    def first_call(self) -> Batch:
        assert self._first is not None
        return self._first[0]

    def run(self, arguments: Mapping[str, Any], is_flat: bool, continues: bool = False) -> Any:
        """The file starts from the model's first state, unless the call `continues` a stream."""
        settings = {name: value for name, value in arguments.items() if name in self._settings}
        others = {name: value for name, value in arguments.items() if name not in settings}
        given = list(others.items()) if is_flat else flat_inputs(others)
        with self._explaining_failures():
            start = self._last_state if continues else self._state
            state = {name: value for name, value in start.items() if name not in dict(given)}
            args, kwargs = self._arranged([*given, *state.items()])
            call = Batch(args, kwargs | settings)
            if self._first is None:
                self._first = self._run_first(call)
                outputs = self._first[1]
            else:
                outputs = self.session.run(call.map(partial(_lowered, self._float_dtype)), continues=continues)
        outputs, self._last_state = _without_state(outputs, state)
        return outputs

    def restart_if_stateful(self) -> bool:
        """Whether the runs so far changed the file's state. From then on, each run starts from the saved state."""
        if not self._runtime.is_torch or self._first is None:
            return False
        with self._explaining_failures():
            if not difference(self._first[1], self.session.run(self._first[0])):
                return False
        self.session.close()
        self.session = self._open(stateful=True)
        return True

    def _arranged(self, given: Named) -> Batch:
        if self._declared is not None:
            return self.session.arrange(match_inputs(self._declared, given, self._notes))
        self._notes.add(
            f"The library names no inputs, so it got {', '.join(name for name, _ in given)}, in that order."
        )
        return self.session.arrange([tensor for _, tensor in given])

    def _run_first(self, call: Batch) -> tuple[Batch, Any]:
        try:
            return call, self.session.run(call)
        except RunError:
            has_floats = any(tensor.is_floating_point() for tensor in call.tensors())
            if any(port.dtype for port in self._declared or ()) or not has_floats:
                raise
            caught("The file declares no dtypes and refuses float32, so the low dtypes are tried")
            for dtype in (torch.float16, torch.bfloat16):
                with tolerating(f"The file refuses {dtype} too", RunError):
                    lowered = call.map(partial(_lowered, dtype))
                    outputs, self._float_dtype = self.session.run(lowered), dtype
                    name = str(dtype).removeprefix("torch.")
                    self._notes.add(f"The file refuses float32 inputs, so they were cast to {name}.")
                    return lowered, outputs
            raise

    def _open(self, stateful: bool) -> Session:
        path, runtime, options = self._path, self._runtime, {"check_inputs": True, "stateful": stateful, **self._where}
        try:
            return runtime.open(path, options, self._worker)
        except RunError as error:
            if runtime.is_torch:  # The model's own code may have registered an operator or a class that the file needs.
                with tolerating("The file does not load in this process either", RunError):
                    session = runtime.open(path, options, Worker(in_process=True))
                    self._notes.add(f"The file was run in this process, because a fresh one cannot load it ({error}).")
                    return session
            if runtime.formats[0] in ("pt2", "torchscript"):
                load(path)  # The frontends recognise the common mistakes, such as a file that holds only weights.
            raise CastplanError(
                f"Cannot load {path} ({error}). Check that any file of weights is beside it. Compiled code needs the "
                "version of the runtime and the kind of processor that it was compiled for."
            ) from error

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            raise CastplanError(
                f"{self._path} does not run on these samples {self._runtime.how} ({error}). Check that it was made "
                "from this model, for these sizes and for a device that this machine has."
            ) from error


def _without_state(outputs: Any, state: dict[str, torch.Tensor]) -> tuple[Any, dict[str, torch.Tensor]]:
    """The model's own outputs, and the new state. Where outputs have no names, the state comes last."""
    if state and isinstance(outputs, dict):
        own = {name: value for name, value in outputs.items() if name.removesuffix("_out") not in state}
        return own, {name: outputs.get(f"{name}_out", value) for name, value in state.items()}
    if state and isinstance(outputs, list) and len(outputs) > len(state):
        return outputs[: -len(state)], dict(zip(state, outputs[-len(state) :], strict=True))
    return outputs, state


def _lowered(dtype: torch.dtype | None, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
