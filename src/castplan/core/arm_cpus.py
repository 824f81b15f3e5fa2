"""The ARM cores that a plan or a library can be made for, and the products that have them."""

from dataclasses import dataclass

HOST = "host"


@dataclass(frozen=True)
class Core:
    name: str  # As LLVM spells it.
    pipes: int  # How many 128-bit multiply-adds it can start in a cycle.
    has_bfmmla: bool
    qemu_model: str  # Only an exact model proves that no newer instruction is used.
    products: tuple[str, ...]


CORES = (
    Core("neoverse-n1", 2, False, "neoverse-n1", ("graviton2", "ampere-altra")),
    Core("neoverse-n2", 2, True, "max", ("cobalt-100",)),
    Core("neoverse-v1", 4, True, "max", ("graviton3",)),
    Core("neoverse-v2", 4, True, "max", ("graviton4", "axion", "grace")),
    Core("cortex-a76", 2, False, "cortex-a76", ("raspberry-pi-5",)),
)
BY_NAME = {core.name: core for core in CORES} | {name: core for core in CORES for name in core.products}
KNOWN = f"The known CPUs are: {', '.join([HOST, *BY_NAME])}."
