"""Keeps a matmul or convolution low when only its range is in the way.

Both are linear in each factor, and multiplying by a power of two loses no digits. So the factors are scaled
until they and the result fit, and the result is scaled back in FP32.
"""

import math
from functools import partial
from typing import NamedTuple

from castplan.core.edits import is_own_weight, reads_for
from castplan.core.graph import Graph, Op, Operand, Origin, Profile
from castplan.core.precisions import UNIFORM, LowFormat
from castplan.core.ranges import HEADROOM, misfit, peak_as_read
from castplan.core.rules import Kind

RESCALED = "rescaled"
_ROOM = 4 * HEADROOM  # A scaled tensor may grow this many times. It costs nothing to be generous.
_SMALLEST_WEIGHT_PEAK = 2.0**-4  # Below this, typical weights would lose digits as subnormals.
_LARGEST_SHIFT = 40  # A tensor that needs more than this holds a mask constant.


class Scaling(NamedTuple):
    scales: tuple[float, float]
    why: str


def factors_of(op: Op) -> list[Operand]:
    """The two operands that are multiplied, or none if the op cannot be rescaled."""
    factors = [operand for operand in op.operands if operand.role.is_data]
    is_product = op.rule in (Kind.MATMUL, Kind.CONVOLUTION) and not op.writes and len(op.results) == 1
    return factors if is_product and len({operand.argument for operand in factors}) == len(factors) == 2 else []


def find_scalings(graph: Graph, profile: Profile, low: LowFormat) -> dict[int, Scaling]:
    found = {}
    for index, op in enumerate(graph.ops):
        values = [*(operand.value for operand in op.operands), *op.results]
        is_seen = all(value in profile.peaks for value in values)
        if is_seen and factors_of(op) and (scaling := _scaling(graph, profile, low, op)):
            found[index] = scaling
    return found


def _scaling(graph: Graph, profile: Profile, low: LowFormat, op: Op) -> Scaling | None:
    peak_of = partial(peak_as_read, graph, profile)

    def is_weight(operand: Operand) -> bool:
        return graph.origin(operand.value) is Origin.WEIGHT

    def problem(scales: tuple[float, float]) -> str | None:
        if reason := misfit(output * math.prod(scales), low):
            return f"output {reason.text}"
        reads = reads_for(tuple(operand.role for operand in op.operands), UNIFORM[low.name], scales)
        for operand, read in zip(op.operands, reads, strict=True):
            noun, headroom = ("weight", 1) if is_weight(operand) else ("input", HEADROOM)
            if reason := misfit(peak_of(operand.value) * read.scale, low, operand.role, headroom):
                return f"{noun} {reason.text}"
        return None

    factors, output = factors_of(op), profile.peaks[op.results[0]]
    if not (why := problem((1, 1))):
        return None
    peaks = [peak_of(factor.value) for factor in factors]
    shifts = [
        _shift(peak, low, 1 if is_weight(factor) else HEADROOM) for factor, peak in zip(factors, peaks, strict=True)
    ]
    # A scale on a shared weight would need a second copy of it.
    adjustable = [side for side in (0, 1) if is_own_weight(graph, factors[side]) or not is_weight(factors[side])]
    if not adjustable or any(shifts[side] for side in {0, 1}.difference(adjustable)):
        return None

    remaining = _shift(output * 2.0 ** sum(shifts), low, HEADROOM)
    step = 1 if remaining > 0 else -1

    def preference(side: int) -> tuple[bool, float]:
        """Prefer a weight while it has room, since it is scaled only once. Then prefer the side with most room."""
        peak = peaks[side] * 2.0 ** (shifts[side] + step)
        return is_weight(factors[side]) and _SMALLEST_WEIGHT_PEAK <= peak <= low.largest, -step * peak

    for _ in range(abs(remaining)):
        shifts[max(adjustable, key=preference)] += step
    scales = 2.0 ** shifts[0], 2.0 ** shifts[1]
    return None if sum(map(abs, shifts)) > _LARGEST_SHIFT or problem(scales) else Scaling(scales, why)


def _shift(peak: float, low: LowFormat, headroom: int) -> int:
    """The exponent of the power of two that makes a tensor fit comfortably; 0 if it fits as it is."""
    if not misfit(peak, low, headroom=headroom):
        return 0
    return math.floor(math.log2((low.largest / _ROOM if peak > 1 else 1) / peak))
