"""The number formats, the precisions that are made of them, and the kernels that a plan may name."""

from dataclasses import dataclass
from typing import NamedTuple

FP32 = "float32"


@dataclass(frozen=True)
class LowFormat:
    name: str
    largest: float
    smallest_normal: float
    exact_up_to: int  # Every whole number up to this one is held exactly.


FLOAT16 = LowFormat("float16", 65504.0, 2.0**-14, 2048)
BFLOAT16 = LowFormat("bfloat16", (2 - 2.0**-7) * 2.0**127, 2.0**-126, 256)
LOW_FORMATS = {low.name: low for low in (FLOAT16, BFLOAT16)}


@dataclass(frozen=True)
class Precision:
    """The number formats of one op. Its sums are always FP32, or as accurate."""

    name: str
    weights: str
    arithmetic: str
    result: str
    fallback: "Precision | None"  # What an op tries next when it cannot have this precision.

    @property
    def with_fallbacks(self) -> list["Precision"]:
        return [self, *(self.fallback.with_fallbacks if self.fallback else ())]


FULL = Precision(FP32, FP32, FP32, FP32, None)
FLOAT16_WEIGHTS = Precision("float16 weights", FLOAT16.name, FP32, FP32, FULL)
# The precisions in which an op has one format throughout, by that format's name.
UNIFORM = {FP32: FULL} | {name: Precision(name, name, name, name, FLOAT16_WEIGHTS) for name in LOW_FORMATS}

DEFAULT = "default"  # The op as the model wrote it, on operands of its dtype.
WIDENED = "widened-float16"  # The op as the model wrote it, in FP32, after a cast of its float16 weights.
WIDENED_ONCE = "widened-float16-once"  # The same, for a runtime that is to cast them as it loads the file.
WIDENING = (WIDENED, WIDENED_ONCE)
PLAIN = (DEFAULT, *WIDENING)  # These need nothing but ordinary casts, which any format can hold.
# The precisions of each kernel. Every kernel but the plain ones is a file in castplan.kernels.
KERNEL_PRECISIONS = {
    DEFAULT: [*UNIFORM.values()],
    WIDENED: [FLOAT16_WEIGHTS],
    WIDENED_ONCE: [FLOAT16_WEIGHTS],
    "prepacked": [*UNIFORM.values()],
    "packed-float16": [FLOAT16_WEIGHTS],
}


class Scheme(NamedTuple):
    """One way to run an op."""

    precision: Precision
    kernel: str = DEFAULT


EXACT = Scheme(FULL)

# A plan file spells a precision as the op's kernel and the format of its arithmetic.
SPELLINGS = {(kernel, each.arithmetic): each for kernel, row in KERNEL_PRECISIONS.items() for each in row}
