"""Runs a TVM library for ARM under qemu, with runner.cpp. The options are `qemu_model` and `qemu_arguments`."""

import hashlib
import os
import platform
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy

from ...base.errors import CastplanError
from ...base.tools import arm_tools
from ...worker.session import BaseSession, Input, Options
from .declared import declared_inputs, machine_of

_RUNNER_SOURCE = Path(__file__).with_name("runner.cpp")


class Session(BaseSession):
    def __init__(self, path: Path, options: Options) -> None:
        if machine_of(path) != "aarch64":
            raise CastplanError(
                f"{path.name} is built for another kind of CPU than this {platform.machine()}. Run it there."
            )
        compiler, qemu, runtime = (tool.require("Running an ARM library here") for tool in arm_tools())
        # The cross-compiler's C library is the one to run with. It is at <root>/lib/libc.so.6.
        root = Path(_output_of([compiler, "-print-file-name=libc.so.6"])).resolve().parents[1]
        arguments = ["-cpu", options.get("qemu_model") or "max", "-L", root, *options.get("qemu_arguments", ())]
        self._path, self._command = path, [qemu, *arguments, _built_runner(compiler, runtime)]

    def inputs(self) -> list[Input] | None:
        return declared_inputs(self._path)

    def bind(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
        return partial(self._emulate, args)

    def _emulate(self, inputs: Sequence[numpy.ndarray]) -> list[numpy.ndarray]:
        with tempfile.TemporaryDirectory() as scratch:
            library, results = Path(scratch, "library.so"), Path(scratch, "results")
            shutil.copyfile(self._path, library)  # TVM picks its loader by the suffix, and follows a link to find it.
            results.mkdir()
            files = [Path(scratch, f"{number}.npy") for number in range(len(inputs))]
            for file, array in zip(files, inputs, strict=True):
                numpy.save(file, array)
            _output_of([*self._command, library, results, *files])
            return [numpy.load(results / f"{number}.npy") for number in range(len(list(results.iterdir())))]


def _built_runner(compiler: str, runtime: str) -> Path:
    """The runner is built on first use, and kept beside TVM's runtime."""
    runner = Path(runtime, f"runner-{hashlib.sha256(_RUNNER_SOURCE.read_bytes()).hexdigest()[:12]}")
    if not runner.exists():
        headers = Path(str(getattr(find_spec("tvm_ffi"), "origin", ""))).with_name("include")
        libraries = ["-Wl,--no-as-needed,-rpath,$ORIGIN", "-ltvm_runtime", "-ltvm_runtime_extra", "-ltvm_ffi"]
        draft = runner.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++17", "-O1", f"-I{headers}", f"-L{runtime}", "-o", draft]
        _output_of([compiler, *flags, _RUNNER_SOURCE, *libraries])
        draft.replace(runner)
    return runner


def _output_of(command: Sequence[Any]) -> str:
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    program = Path(command[0]).name
    if finished.returncode < 0:
        raise RuntimeError(f"{program}: {signal.strsignal(-finished.returncode)}")
    if finished.returncode:
        lines = finished.stderr.strip().splitlines() or [f"exit status {finished.returncode}"]
        raise RuntimeError(f"{program}: {next((line for line in reversed(lines) if 'rror' in line), lines[-1])}")
    return finished.stdout.strip()
