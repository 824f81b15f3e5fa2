"""What a plan can be for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    # A timed target lowers an op only where that is faster, and may mix the low formats. The other kind lowers all
    # that it can, for the smallest model.
    is_timed: bool
    has_kernels: bool  # Whether its plans may name kernels other than the default one.
    folding_growth: float  # The share by which constant folding may add to the weights.


TARGETS = {
    target.name: target
    for target in (
        Target("generic", is_timed=False, has_kernels=False, folding_growth=0.002),
        Target("native", is_timed=True, has_kernels=True, folding_growth=0.1),
    )
}
