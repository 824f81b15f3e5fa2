"""The runtimes, and a session in one of them as castplan's own process sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch

from castplan.backends.tvm.declared import is_for_this_cpu
from castplan.base.log import log
from castplan.inputs.arrays import as_array, as_tensor
from castplan.inputs.samples import Batch
from castplan.process._compat import pytree
from castplan.process.state import SEED
from castplan.process.tf32 import cublas_settings
from castplan.worker.process import Worker
from castplan.worker.session import Options


@dataclass(frozen=True)
class Runtime:
    name: str  # Its module in castplan.backends, which has a `Session`.
    formats: tuple[str, ...]
    how: str  # completes "the error ...", and is the key of that error in what `check` reports
    how_saved: str | None = None  # the key in `Saved.errors` if that differs; it may name options in braces
    is_torch: bool = False  # True if it takes tensors and its files may have state; the others take NumPy arrays
    is_simulation: bool = False  # True if its time says nothing about the file's speed
    suits: Callable[[Path, Options], bool] = lambda path, options: True

    def open(self, path: Path, options: Options, worker: Worker) -> "Session":
        return Session(self, path, options, worker)


def _needs_qemu(path: Path, options: Options) -> bool:
    return not is_for_this_cpu(path, options)


RUNTIMES = (
    Runtime("torch.session", ("pt2",), "on this machine", "reloaded", is_torch=True),
    Runtime("torch.script.session", ("torchscript",), "on this machine", "reloaded", is_torch=True),
    Runtime("aoti.session", ("aoti",), "on this machine", "reloaded", is_torch=True),
    Runtime("onnxruntime.session", ("onnx",), "in ONNX Runtime"),
    Runtime("onnxruntime.strict_rounding", ("onnx",), "with strict rounding", is_simulation=True),
    Runtime("openvino.session", ("openvino",), "in OpenVINO"),
    Runtime("tvm.session", ("tvm",), "on this machine", "on this host", suits=is_for_this_cpu),
    Runtime("tvm.qemu", ("tvm",), "under qemu", "under qemu as {cpu}", is_simulation=True, suits=_needs_qemu),
)


def runtimes_for(format: str, path: Path, options: Options) -> list[Runtime]:
    return [runtime for runtime in RUNTIMES if format in runtime.formats and runtime.suits(path, options)]


class Declared(NamedTuple):
    """One input of a file."""

    name: str  # empty if it has none
    dtype: torch.dtype | None = None
    is_optional: bool = False


class Session:
    """A file or a folder that is open in a worker. It takes and gives tensors, whatever the runtime uses."""

    def __init__(self, runtime: Runtime, path: Path, options: Options, worker: Worker) -> None:
        log.info("Opening %s in the runtime %s, with the options %s", path, runtime.name, options)
        self.runtime, self._worker, self._number = runtime, worker, next(worker.session_numbers)
        self._takes_tensors = runtime.is_torch and not path.is_dir()
        options = {
            "seed": SEED,
            "cublas": cublas_settings(),
            "runtime": runtime.name,
            "format": runtime.formats[0],
            "is_simulation": runtime.is_simulation,
            **options,
        }
        module = ".folder" if path.is_dir() else f"..backends.{runtime.name}"
        worker.ask("open", self._number, module, path.absolute(), options)

    @property
    def inputs(self) -> list[Declared] | None:
        """What the file declares that it takes, as a flat list, or None if it does not say."""
        found = self._use("inputs")
        if found is None:
            return None
        return [Declared(name, getattr(torch, dtype or "", None), is_optional) for name, dtype, is_optional in found]

    def settings(self) -> list[str]:
        """The keyword arguments that the file takes besides `inputs`, such as a rate or a flag."""
        return self._use("settings")

    @property
    def device(self) -> str:
        """The kind of device that the file really runs on."""
        return self._use("runs_on")

    @property
    def first_overflow(self) -> str | None:
        return self._use("first_overflow")

    def low_arithmetic(self) -> list[str]:
        """The names of the low dtypes in which the device really computes, in this runtime."""
        return self._use("low_arithmetic")

    def arrange(self, inputs: Sequence[torch.Tensor | None]) -> Batch:
        """The call that gives the file one value for each of `inputs`. None leaves an optional one out."""
        args, kwargs = self._use("arrange", list(inputs))
        return Batch(tuple(args), kwargs)

    def run(self, batch: Batch, method: str = "forward", continues: bool = False) -> Any:
        """A file with state starts from what was saved, unless the call `continues` a stream."""
        if continues and self.runtime.is_torch:
            self._use("keep_state")
        return self._use("run", method, *batch)

    def time(self, batch: Batch, method: str = "forward") -> float:
        """The seconds that one call takes. A few calls are timed inside the worker, so the pipes do not count."""
        return self._use("time", method, *batch)

    def least_time(self, batch: Batch) -> float:
        return self._use("least_time", "forward", *batch)

    def pace(self, generation: Batch) -> tuple[float, float | None]:
        """For a folder: the seconds until the first token, and the tokens that each row then gets in a second."""
        return self._use("pace", generation.kwargs)

    def continuation(self, generation: Batch, preferred: torch.Tensor) -> torch.Tensor:
        """For a folder: the tokens, which are its own from the first step at which it prefers another than FP32."""
        return self._use("continuation", generation.kwargs, preferred)

    def memory(self) -> int | None:
        """The bytes that the file's whole worker process holds, or None if that is not known."""
        return None if self._worker.is_in_process else self._worker.ask("memory")

    def close(self) -> None:
        self._worker.ask("close", self._number)

    def _use(self, member: str, *arguments: Any) -> Any:
        if not self._takes_tensors:
            arguments = pytree.tree_map_only(torch.Tensor, as_array, arguments)
        result = self._worker.ask("use", self._number, member, *arguments)
        return result if self._takes_tensors else pytree.tree_map_only(numpy.ndarray, as_tensor, result)
