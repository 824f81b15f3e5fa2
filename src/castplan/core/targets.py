"""What a plan can be for."""

from dataclasses import dataclass

from castplan.base.errors import CastplanError
from castplan.core.precisions import (
    DEFAULT,
    INT4_BY_GROUP,
    INT4_BY_WIDE_GROUP,
    INT4_ROWS,
    INT4_ROWS_BY_GROUP,
    INT4_WEIGHTS,
    INT8_BY_GROUP,
    INT8_ROWS_BY_GROUP,
    INT8_WEIGHTS,
    KERNEL_PRECISIONS,
    OF_BYTES,
    PLAIN,
    WIDENED,
    Precision,
)


@dataclass(frozen=True)
class Target:
    name: str
    # A timed target lowers an op only where that is faster, and may mix the low formats. The other kind lowers all
    # that it can, for the smallest model.
    is_timed: bool
    kernels: tuple[str, ...]  # The kernels that its plans may name.
    integers: tuple[Precision, ...] = ()  # The integer schemes that they may name.
    folding_growth: float = 0.002  # The share by which constant folding may add to the weights.
    # A target for a runtime other than torch is tuned on files of this format, and saves as nothing else.
    format: str | None = None
    runtime: str = "torch"  # Where it runs, as a report calls that.
    lowers_by_itself: bool = False  # Whether that runtime by default lowers every op, where the CPU is fast at it.
    reads_low_cache: bool = False  # Whether its FP32 attention reads a low cache with no cast before it.
    has_byte_cache: bool = False  # Whether it can hold the key-value cache in int8.
    takes_cpu: bool = False  # Whether it can plan for a named ARM CPU.
    # A runtime that widens the weights as it loads them runs the very same code, so a smaller loss than this is noise.
    smaller_may_lose: float = 0.93

    @property
    def has_kernels(self) -> bool:
        """Whether it is for kernels that prepare their weights in torch."""
        return any(kernel not in PLAIN for kernel in self.kernels)


_IN_TORCH = tuple(kernel for kernel in KERNEL_PRECISIONS if kernel == DEFAULT or kernel not in PLAIN)
FOR_TABLES = (INT8_WEIGHTS, INT4_WEIGHTS)  # A table that no layer reads has no input to round.
_IN_RUNTIMES = (*FOR_TABLES, *OF_BYTES, INT8_BY_GROUP, INT4_BY_GROUP, INT4_BY_WIDE_GROUP)

TARGETS = {
    target.name: target
    for target in (
        Target("generic", is_timed=False, kernels=(DEFAULT,), integers=(*FOR_TABLES, INT4_ROWS)),
        Target(
            "native",
            is_timed=True,
            kernels=_IN_TORCH,
            integers=(*FOR_TABLES, *OF_BYTES),
            folding_growth=0.1,
            smaller_may_lose=0.97,
        ),
        # Freezing folds a cast into its weight, so a package gains nothing from widened ones.
        Target("aoti", True, (DEFAULT,), format="aoti", runtime="AOTInductor"),
        Target(
            "onnxruntime",
            True,
            (DEFAULT, WIDENED),
            _IN_RUNTIMES,
            format="onnx",
            runtime="ONNX Runtime",
            takes_cpu=True,
        ),
        Target(
            "openvino",
            True,
            PLAIN,
            (*_IN_RUNTIMES, INT8_ROWS_BY_GROUP, INT4_ROWS_BY_GROUP),
            format="openvino",
            runtime="OpenVINO",
            lowers_by_itself=True,
            reads_low_cache=True,
            has_byte_cache=True,
        ),
        # It widens low weights in the inner loop, so a loss there is no noise.
        Target(
            "tvm",
            True,
            (DEFAULT, WIDENED),
            format="tvm",
            runtime="TVM",
            takes_cpu=True,
            smaller_may_lose=0.97,
        ),
    )
}


def check_target(goal: Target, format: str) -> None:
    if goal.format not in (None, format):
        raise CastplanError(
            f'A result for target="{goal.name}" is tuned in that runtime, so it saves only in the {goal.format} '
            f'format, not as {format}. For every format, convert with target="generic".'
        )
