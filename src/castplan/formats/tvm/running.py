"""Runs a TVM library, whoever built it, in a process of its own: directly, or under qemu."""

import hashlib
import inspect
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy
import torch

from castplan.base.errors import CastplanError
from castplan.base.files import PathLike, replacing
from castplan.formats.formats import FORMATS
from castplan.formats.tvm import host_runner, tools

RUNNER_SOURCE = Path(__file__).with_name("runner.cpp")
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}


def run_library(path: PathLike, inputs: Sequence[torch.Tensor], emulate: str | None = None) -> list[torch.Tensor]:
    """The tensors that `main` returns, in order.

    `emulate` is the qemu model to run it on. By default an AArch64 library gets "max", unless this is such a machine.
    """
    FORMATS["tvm"].writer()  # says how to install TVM if it is missing
    machine = machine_of(Path(path))
    if emulate is None and machine == platform.machine():
        return run_with([sys.executable, "-c", inspect.getsource(host_runner)], Path(path), inputs)
    if machine != "aarch64":
        raise CastplanError(f"{path} is built for another kind of CPU than this {platform.machine()}. Run it there.")
    return run_with(emulated_runner(emulate or "max"), Path(path), inputs)


def machine_of(path: Path) -> str | None:
    """The kind of CPU that a library is for, as `platform.machine()` spells it."""
    try:
        with path.open("rb") as file:
            header = file.read(20)
    except OSError as error:
        raise CastplanError(f"Cannot read {path}: {error.strerror}.") from error
    if header.startswith(b"\x7fELF"):
        return _ELF_MACHINES.get(int.from_bytes(header[18:], "little"))
    if sys.platform != "linux":
        return platform.machine()
    raise CastplanError(f"{path} is not a shared library. Give the file that TVM's export_library wrote.")


def emulated_runner(model: str, *qemu_options: str) -> list[str]:
    """The command that starts runner.cpp under qemu. The runner is built on first use, and kept."""
    compiler, qemu, runtime = (tool.require("Running an ARM library here") for tool in tools.arm_tools())
    runner = Path(runtime, f"runner-{hashlib.sha256(RUNNER_SOURCE.read_bytes()).hexdigest()[:12]}")
    if not runner.exists():
        headers = Path(str(getattr(find_spec("tvm_ffi"), "origin", ""))).with_name("include")
        libraries = ["-Wl,--no-as-needed,-rpath,$ORIGIN", "-ltvm_runtime", "-ltvm_runtime_extra", "-ltvm_ffi"]
        with replacing(runner) as draft:
            flags = ["-std=c++17", "-O1", f"-I{headers}", f"-L{runtime}", "-o", str(draft)]
            _run([compiler, *flags, str(RUNNER_SOURCE), *libraries], f"{compiler} cannot build {RUNNER_SOURCE}")
    # The cross-compiler's C library is the one to run with: <root>/lib/libc.so.6.
    libc = _run([compiler, "-print-file-name=libc.so.6"], f"{compiler} does not run")
    return [qemu, "-cpu", model, "-L", str(Path(libc).resolve().parents[1]), *qemu_options, str(runner)]


def run_with(runner: Sequence[str], library: Path, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    with tempfile.TemporaryDirectory() as scratch:
        loadable, results = Path(scratch, "library.so"), Path(scratch, "results")
        shutil.copyfile(library, loadable)  # TVM picks its loader by the suffix, and follows a link to find it
        results.mkdir()
        files = [Path(scratch, f"{number}.npy") for number in range(len(inputs))]
        for file, tensor in zip(files, inputs, strict=True):
            numpy.save(file, tensor.detach().cpu().contiguous().numpy())
        _run([*runner, *map(str, (loadable, results, *files))], f"{library.name} does not run on these inputs")
        count = len(list(results.iterdir()))
        return [torch.from_numpy(numpy.load(results / f"{number}.npy")) for number in range(count)]


def _run(command: Sequence[str], failure: str) -> str:
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if finished.returncode < 0:
        raise CastplanError(f"{failure}: {signal.strsignal(-finished.returncode)}.")
    if finished.returncode:
        lines = finished.stderr.strip().splitlines() or [f"exit status {finished.returncode}"]
        raise CastplanError(f"{failure}: {next((line for line in reversed(lines) if 'rror' in line), lines[-1])}")
    return finished.stdout.strip()
