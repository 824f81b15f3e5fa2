"""The rule table: what each kind of op means for its precision. Frontends say which kind each of their ops is."""

from enum import Enum, auto


class Tier(Enum):
    HEAVY = auto()  # Low, unless its numbers or a pin forbid it.
    FREE = auto()  # Low or FP32, whichever moves and casts fewer bytes.
    SENSITIVE = auto()  # FP32, unless it is forced low.
    FIXED = auto()  # Always FP32, because there may be nothing else to run.


class Kind(Enum):
    """Each has the name of its rule in a plan, its tier, and the reason why it is FP32 if it is."""

    MATMUL = "matmul", Tier.HEAVY
    CONVOLUTION = "convolution", Tier.HEAVY
    ATTENTION = "attention", Tier.HEAVY
    RECURRENT = "recurrent", Tier.HEAVY

    LOOKUP = "lookup", Tier.FREE
    FILL = "fill", Tier.FREE
    MOVEMENT = "movement", Tier.FREE
    ARITHMETIC = "arithmetic", Tier.FREE
    ACTIVATION = "activation", Tier.FREE
    BATCH_NORM = "batch-norm", Tier.FREE
    FUSED_NORM = "fused-norm", Tier.FREE  # Its kernel computes in FP32 inside.
    CONTRACT = "contract", Tier.FREE  # A custom operator that is declared to accept low inputs.

    SUM = "sum", Tier.SENSITIVE, "sums lose small terms and outgrow their inputs"
    LOOP = "loop", Tier.SENSITIVE, "a loop-carried value gathers error on every trip"
    EXPONENTIAL = "exponential", Tier.SENSITIVE, "exponentials, logarithms and powers need the range"
    DIVISION = "division", Tier.SENSITIVE, "a divisor can be tiny or huge on other data"
    SOFTMAX = "softmax", Tier.SENSITIVE, "softmax sums exponentials"
    NORM = "norm", Tier.SENSITIVE, "normalisation statistics need the range and the digits"
    LOSS = "loss", Tier.SENSITIVE, "losses sum many small terms"
    ANGLE = "angle", Tier.SENSITIVE, "angles need absolute precision"
    SAMPLING = "sampling", Tier.SENSITIVE, "pixel coordinates need absolute precision"
    DECISION = "decision", Tier.SENSITIVE, "rounding could change a discrete result"

    NO_KERNEL = "no-kernel", Tier.FIXED, "has no low kernel on some devices"
    CONVERSION = "conversion", Tier.FIXED, "makes or reinterprets numbers of a stated type"
    CONTAINER = "container", Tier.FIXED, "a TorchScript list, tuple, dict or attribute holds it"
    BOUNDARY = "boundary", Tier.FIXED, "an ONNX branch, loop or sequence takes or gives it"
    UNKNOWN = "unknown", Tier.FIXED, "no rule covers it, so it keeps the dtypes it had"

    def __init__(self, label: str, tier: Tier, reason: str = "") -> None:
        self.label, self.tier, self.reason = label, tier, reason

    @property
    def is_heavy(self) -> bool:
        return self.tier is Tier.HEAVY


class Role(Enum):
    """What an operand is to its op. All but a statistic are read in the op's own dtype."""

    DATA = auto()
    COORDINATES = auto()  # Data that says where to sample, so that the way to it must be exact.
    BIAS = auto()  # It does no harm if it underflows.
    MASK = auto()  # It is saturated instead of overflowing.
    STATISTIC = auto()  # Even a low op reads it in FP32.

    @property
    def is_data(self) -> bool:
        return self in (Role.DATA, Role.COORDINATES)
