"""The CPUs that a library can be built for, and the inner loops that each one has."""

import platform
from dataclasses import dataclass
from enum import Enum, auto

from tvm.target import Target, codegen

from castplan.base.errors import CastplanError, did_you_mean
from castplan.core.arm_cpus import BY_NAME, HOST, KNOWN

AARCH64 = "aarch64-linux-gnu"


class Loop(Enum):
    WIDENED = auto()  # Operands become FP32 as they are loaded.
    FMLA = auto()  # Products and sums are float16, at twice FP32's rate.
    FMLAL = auto()  # Products are float16, and sums are FP32.
    PAIRS = auto()  # Each FP32 lane gains two bfloat16 products: `vdpbf16ps` or `bfdot`.
    BFMMLA = auto()  # Two rows by two columns of FP32 sums gain four bfloat16 products each.


@dataclass(frozen=True)
class Cpu:
    name: str
    target: Target
    features: frozenset[str]

    @property
    def is_arm(self) -> bool:
        return "neon" in self.features

    @property
    def has_fmla(self) -> bool:
        return "fullfp16" in self.features

    def loop_for(self, dtype: str) -> Loop:
        """The fastest inner loop that takes this dtype and sums in FP32."""
        if dtype == "float16" and "fp16fml" in self.features:
            return Loop.FMLAL
        if dtype == "bfloat16" and self.features & {"bf16", "avx512bf16"}:
            return Loop.BFMMLA if self.is_arm else Loop.PAIRS
        return Loop.WIDENED

    @property
    def is_foreign(self) -> bool:
        """True if its code needs a cross-compiler."""
        return self.name != HOST and platform.machine() != "aarch64"

    @property
    def emulated_as(self) -> str | None:
        """The qemu model that runs its code, or None if this machine does."""
        needed = self.features & {"fullfp16", "fp16fml", "bf16", "i8mm", "dotprod"}
        return BY_NAME[self.name].qemu_model if self.is_foreign or not needed <= cpu_named(HOST).features else None

    @property
    def vector_bits(self) -> int:
        return 512 if "avx512f" in self.features else 256 if "avx" in self.features else 128

    @property
    def vector_registers(self) -> int:
        return 32 if self.features & {"avx512f", "neon"} else 16


def cpu_named(name: object) -> Cpu:
    if name in (None, HOST):
        return _describe(HOST, codegen.llvm_get_system_cpu(), codegen.llvm_get_system_triple())
    if isinstance(name, str) and name in BY_NAME:
        return _describe(name, BY_NAME[name].name, AARCH64)
    is_arm = isinstance(name, str) and codegen.llvm_is_valid_cpu(name, AARCH64)
    if is_arm and not _describe(str(name), str(name), AARCH64).has_fmla:
        raise CastplanError(f"{name} has no float16 arithmetic, so float16 code would not run on it. {KNOWN}")
    raise CastplanError(f"Unknown CPU {name!r}.{did_you_mean(str(name), BY_NAME)} {KNOWN}")


def _describe(name: str, model: str, triple: str) -> Cpu:
    # The kernels are written for NEON, and some clouds turn SVE and the ciphers off.
    unused = ["-sve", "-sve2", "-sha3", "-sm4"] if triple.startswith(("aarch64", "arm64")) else []
    target = Target({"kind": "llvm", "mtriple": triple, "mcpu": model, **({"mattr": unused} if unused else {})})
    return Cpu(name, target, frozenset(map(str, codegen.llvm_get_cpu_features(target))))
