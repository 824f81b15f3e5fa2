"""The programs and libraries that building and running for ARM need. Nothing here imports TVM.

The worker reads this file too, where only relative imports work.
"""

import os
import shutil
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from .errors import CastplanError
from .log import caught

# The files to take from each of TVM's AArch64 wheels.
RUNTIME_FILES = {
    "apache-tvm": ("tvm/lib/libtvm_runtime.so", "tvm/lib/libtvm_runtime_extra.so"),
    "apache-tvm-ffi": ("tvm_ffi/lib/libtvm_ffi.so",),
}


@dataclass(frozen=True)
class Tool:
    name: str
    path: Path | None  # None if it is missing
    install_command: str

    def require(self, purpose: str) -> str:
        if self.path is None:
            raise CastplanError(f"{purpose} needs {self.name}. Install it with: {self.install_command}")
        return str(self.path)


def arm_tools() -> list[Tool]:
    """The first builds a library for ARM; all three are needed to run it on another machine."""
    return [cross_compiler(), emulator(), arm_runtime()]


def host_compiler() -> Tool:
    return _program("g++", "g++") if shutil.which("g++") or not shutil.which("c++") else _program("c++", "g++")


def cross_compiler() -> Tool:
    return _program("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu")


def emulator() -> Tool:
    return _program("qemu-aarch64", "qemu-user")


def arm_runtime() -> Tool:
    folder = runtime_folder()
    is_whole = all((folder / Path(file).name).exists() for files in RUNTIME_FILES.values() for file in files)
    return Tool("TVM's runtime for AArch64", folder if is_whole else None, "castplan fetch-tvm-runtime")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "castplan"


def runtime_folder() -> Path:
    """Named after the installed versions of TVM, which the runtime must match."""
    return cache_folder() / "-".join(["tvm-aarch64", *map(installed_version, RUNTIME_FILES)])


def installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        caught("%s is not installed", package)
        return "none"


def _program(name: str, package: str) -> Tool:
    found = shutil.which(name)
    return Tool(name, Path(found) if found else None, f"sudo apt-get install {package}")
