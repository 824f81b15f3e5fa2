"""The CPUs that a library can be built for, and how each one multiplies float16."""

import platform
from dataclasses import dataclass
from enum import Enum, auto

from tvm.target import Target, codegen

from castplan.base.errors import CastplanError, did_you_mean

HOST = "host"
AARCH64 = "aarch64-linux-gnu"
# Each server is mapped to the qemu model that runs its code.
# Only an exact model proves that no newer instruction is used.
SERVERS = {"neoverse-n1": "neoverse-n1", "neoverse-n2": "max", "neoverse-v1": "max", "neoverse-v2": "max"}


class Arithmetic(Enum):
    WIDENED = auto()  # Operands become FP32 as they are loaded.
    FMLA = auto()  # Products and sums are float16, at twice FP32's rate.
    FMLAL = auto()  # Products are float16, and sums are FP32.


@dataclass(frozen=True)
class Cpu:
    name: str
    target: Target
    features: frozenset[str]

    @property
    def arithmetic(self) -> Arithmetic:
        if "fp16fml" in self.features:
            return Arithmetic.FMLAL
        return Arithmetic.FMLA if "fullfp16" in self.features else Arithmetic.WIDENED

    @property
    def is_foreign(self) -> bool:
        """True if its code needs a cross-compiler."""
        return self.name != HOST and platform.machine() != "aarch64"

    @property
    def emulated_as(self) -> str | None:
        """The qemu model that runs its code, or None if this machine does."""
        needed = self.features & {"fullfp16", "fp16fml", "sve", "sve2"}
        return SERVERS[self.name] if self.is_foreign or not needed <= cpu_named(HOST).features else None

    @property
    def vector_bits(self) -> int:
        return 512 if "avx512f" in self.features else 256 if "avx" in self.features else 128

    @property
    def vector_registers(self) -> int:
        return 32 if self.features & {"avx512f", "neon"} else 16


def cpu_named(name: object) -> Cpu:
    if name in (None, HOST):
        return _describe(HOST, codegen.llvm_get_system_cpu(), codegen.llvm_get_system_triple())
    if isinstance(name, str) and name in SERVERS:
        return _describe(name, name, AARCH64)

    known = f"The known CPUs are: {', '.join([HOST, *SERVERS])}."
    is_arm = isinstance(name, str) and codegen.llvm_is_valid_cpu(name, AARCH64)
    if is_arm and _describe(str(name), str(name), AARCH64).arithmetic is Arithmetic.WIDENED:
        raise CastplanError(f"{name} has no float16 arithmetic, so float16 code would not run on it. {known}")
    raise CastplanError(f"Unknown CPU {name!r}.{did_you_mean(str(name), SERVERS)} {known}")


def _describe(name: str, model: str, triple: str) -> Cpu:
    target = Target({"kind": "llvm", "mtriple": triple, "mcpu": model})
    return Cpu(name, target, frozenset(map(str, codegen.llvm_get_cpu_features(target))))
