"""Runs a TVM library that was built for this machine, in Relax's virtual machine."""

import importlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...worker.session import BaseSession, Input, Options
from .declared import declared_inputs

_ARITHMETIC = {"bfloat16": {"avx512bf16", "bf16"}, "float16": {"fullfp16"}}  # LLVM's names for the CPU's features.


class Session(BaseSession):
    def __init__(self, path: Path, options: Options) -> None:
        self._path, self._runtime = path, _import_runtime()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            # TVM picks its loader by the suffix, and the system would reuse a library of the same path.
            library = self._runtime.load_module(str(shutil.copyfile(path, Path(scratch, "library.so"))))
        self._machine = self._runtime.vm.VirtualMachine(library, self._runtime.cpu())

    def inputs(self) -> list[Input] | None:
        return declared_inputs(self._path)

    def low_arithmetic(self) -> list[str]:
        from tvm.target import Target, codegen

        cpu, triple = codegen.llvm_get_system_cpu(), codegen.llvm_get_system_triple()
        host = Target({"kind": "llvm", "mtriple": triple, "mcpu": cpu})
        features = set(map(str, codegen.llvm_get_cpu_features(host)))
        return [dtype for dtype, names in _ARITHMETIC.items() if names & features]

    def bind(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
        return partial(self._machine["main"], *map(self._runtime.tensor, args))

    def run(self, *call: Any) -> list[Any]:
        return _arrays_in(self.bind(*call)())


def _import_runtime() -> Any:
    """TVM imports torch if it can, which takes seconds, so torch is hidden meanwhile."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        importlib.import_module("tvm.runtime.vm")
        return sys.modules["tvm.runtime"]
    finally:
        if sys.modules["torch"] is None:
            del sys.modules["torch"]


def _arrays_in(result: Any) -> list[Any]:
    if hasattr(result, "numpy"):
        return [result.numpy()]
    return [array for item in result or () for array in _arrays_in(item)]
