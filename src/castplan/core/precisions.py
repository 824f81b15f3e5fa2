"""The number formats, the precisions that are made of them, and the kernels that a plan may name."""

from dataclasses import dataclass
from enum import Enum, auto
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


class Inputs(Enum):
    """How a layer with integer weights reads its input."""

    FP32 = auto()
    BY_GROUP = auto()  # As bytes, with a scale for each few channels of each row, which is found as the model runs.
    BY_TOKEN = auto()  # The same with one scale for each row.
    FIXED = auto()  # As bytes, with scales from the samples. What lies far beyond those is clipped.


ROTATION = 32  # So many channels are mixed, which lowers a lone outlier nearly sixfold.
INPUT_GROUP = 32  # OpenVINO's default, and the block of ONNX Runtime's kernel.


@dataclass(frozen=True)
class Integers:
    bits: int
    group: int  # So many weights of a row share a scale. With 0, the whole row does.
    inputs: Inputs
    is_rotated: bool = False  # Whether blocks of channels are mixed first, at the cost of a small FP32 product.

    @property
    def multiplies_bytes(self) -> bool:
        """Whether whole rows of bytes are multiplied, and summed as integers."""
        return self.inputs in (Inputs.BY_TOKEN, Inputs.FIXED)

    def fits(self, width: int) -> bool:
        """Whether it can encode rows of so many inputs."""
        blocks = self.group, INPUT_GROUP * (self.inputs is Inputs.BY_GROUP), ROTATION * self.is_rotated, 8 // self.bits
        return all(width % block == 0 for block in blocks if block)

    def bytes_for(self, rows: int, elements: int) -> int:
        """The scales of groups are float16, and those of rows FP32."""
        return elements * self.bits // 8 + (2 * elements // self.group if self.group else 4 * rows)


@dataclass(frozen=True)
class Precision:
    """The number formats of one op. Its sums are always FP32, or as accurate."""

    name: str
    weights: str
    arithmetic: str
    result: str
    fallback: "Precision | None"  # What an op tries next when it cannot have this precision.
    integers: Integers | None = None

    @property
    def with_fallbacks(self) -> list["Precision"]:
        return [self, *(self.fallback.with_fallbacks if self.fallback else ())]


FULL = Precision(FP32, FP32, FP32, FP32, None)
FLOAT16_WEIGHTS = Precision("float16 weights", FLOAT16.name, FP32, FP32, FULL)
# The precisions in which an op has one format throughout, by that format's name.
UNIFORM = {FP32: FULL} | {name: Precision(name, name, name, name, FLOAT16_WEIGHTS) for name in LOW_FORMATS}


def _integer(name: str, bits: int, group: int, inputs: Inputs, is_rotated: bool = False) -> Precision:
    return Precision(name, f"int{bits}", FP32, FP32, FLOAT16_WEIGHTS, Integers(bits, group, inputs, is_rotated))


INT8_WEIGHTS = _integer("int8 weights", 8, 0, Inputs.FP32)
INT4_WEIGHTS = _integer("int4 weights", 4, 32, Inputs.FP32)
INT4_ROWS = _integer("int4 weights by row", 4, 0, Inputs.FP32)
INT8_BY_GROUP = _integer("int8 by group", 8, 32, Inputs.BY_GROUP)
INT8_ROWS_BY_GROUP = _integer("int8 by row and group", 8, 0, Inputs.BY_GROUP)
INT4_BY_GROUP = _integer("int4 by group", 4, 32, Inputs.BY_GROUP)
INT4_BY_WIDE_GROUP = _integer("int4 by wide group", 4, 128, Inputs.BY_GROUP)
INT4_ROWS_BY_GROUP = _integer("int4 by row and group", 4, 0, Inputs.BY_GROUP)
INT8_BY_TOKEN = _integer("int8 by token", 8, 0, Inputs.BY_TOKEN)
INT8_FIXED = _integer("int8 with fixed scales", 8, 0, Inputs.FIXED)
ROTATED_BY_TOKEN = _integer("rotated int8 by token", 8, 0, Inputs.BY_TOKEN, is_rotated=True)
ROTATED_FIXED = _integer("rotated int8 with fixed scales", 8, 0, Inputs.FIXED, is_rotated=True)
_WEIGHTS_ALONE = (INT8_WEIGHTS, INT4_WEIGHTS, INT4_ROWS)
_BY_GROUP = (INT8_BY_GROUP, INT8_ROWS_BY_GROUP, INT4_BY_GROUP, INT4_BY_WIDE_GROUP, INT4_ROWS_BY_GROUP)
OF_BYTES = (ROTATED_BY_TOKEN, INT8_BY_TOKEN, ROTATED_FIXED, INT8_FIXED)
INTEGER_PRECISIONS = {precision.name: precision for precision in (*_WEIGHTS_ALONE, *_BY_GROUP, *OF_BYTES)}
INTEGER_DTYPES = ("int8", "int4")  # From the widest to the narrowest.
BYTE_CACHE = "int8"  # A runtime rounds such a cache as it stores it. The graph's ops keep their floats.

DEFAULT = "default"  # The op as the model wrote it, on operands of its dtype.
WIDENED = "widened-float16"  # The op as the model wrote it, in FP32, after a cast of its float16 weights.
WIDENED_ONCE = "widened-float16-once"  # The same, for a runtime that is to cast them as it loads the file.
WIDENING = (WIDENED, WIDENED_ONCE)
AS_CONVOLUTION = "convolution"  # A product of bytes as a 1x1 convolution, which some CPUs have the better kernel for.
PLAIN = (DEFAULT, *WIDENING, AS_CONVOLUTION)  # These need nothing but ordinary ops, which any format can hold.
PREPACKED_INT8 = "prepacked-int8"
# The precisions of each kernel. Every kernel but the plain ones is a file in castplan.kernels.
KERNEL_PRECISIONS = {
    DEFAULT: [*UNIFORM.values(), *INTEGER_PRECISIONS.values()],
    AS_CONVOLUTION: [*OF_BYTES],
    PREPACKED_INT8: [*OF_BYTES],
    WIDENED: [FLOAT16_WEIGHTS],
    WIDENED_ONCE: [FLOAT16_WEIGHTS],
    "prepacked": [*UNIFORM.values()],
    "packed-float16": [FLOAT16_WEIGHTS],
}


class Scheme(NamedTuple):
    """One way to run an op."""

    precision: Precision
    kernel: str = DEFAULT

    @property
    def bytes_in_memory(self) -> int:
        """The bytes that one weight of a float scheme takes once it is loaded."""
        return 4 if self.precision.weights == FP32 or self.kernel == WIDENED_ONCE else 2

    @property
    def name(self) -> str:
        return self.precision.name if self.kernel == DEFAULT else f"{self.precision.name}, {self.kernel}"


EXACT = Scheme(FULL)

# A plan file spells a precision as the op's kernel, and the format of its arithmetic or else its integer scheme.
SPELLINGS = {
    (kernel, precision.name if precision.integers else precision.arithmetic): precision
    for kernel, precisions in KERNEL_PRECISIONS.items()
    for precision in precisions
}
