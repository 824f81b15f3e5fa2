"""What the runtimes for TVM read from a library, without loading it."""

import mmap
import platform
import re
import sys
from pathlib import Path

from ...base.errors import CastplanError
from ...worker.session import Input, Options

_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
# A library for another CPU cannot be loaded to ask it, but the messages of its input checks describe each input.
_INPUT = re.compile(rb'fn=main, loc=param\[(\d+)\], param=([\w.]+), annotation=R.Tensor\([^"]{0,999}?dtype="(\w+)"')


def declared_inputs(path: Path) -> list[Input] | None:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        found = {int(number): (name.decode(), dtype.decode(), False) for number, name, dtype in _INPUT.findall(content)}
    is_complete = bool(found) and sorted(found) == list(range(len(found)))
    return [found[number] for number in sorted(found)] if is_complete else None


def is_for_this_cpu(path: Path, options: Options) -> bool:
    return not options.get("qemu_model") and machine_of(path) == platform.machine()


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
