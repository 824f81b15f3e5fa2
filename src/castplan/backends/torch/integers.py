"""Torch's integer kernel, and its time for a site."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from castplan.core.precisions import OF_BYTES, PREPACKED_INT8, Scheme
from castplan.kernels.kernel import Epilogue
from castplan.kernels.onednn_int8 import OneDnnInt8
from castplan.process.timing import Clock
from castplan.search.shapes import Workload
from castplan.weights.layers import integers_of
from castplan.weights.shaping import rotated, rotation_for

_SECONDS, _ROUNDS = 0.06, 5


def available(device: torch.device) -> list[Scheme]:
    """Torch's kernels for integer weights and FP32 inputs are many times slower than FP32's, so they are left out."""
    return [Scheme(precision, PREPACKED_INT8) for precision in OF_BYTES if OneDnnInt8().supports((), precision, device)]


def seconds(clock: Clock, workload: Workload, schemes: Sequence[Scheme]) -> dict[Scheme, float]:
    def measure() -> dict[str, float]:
        return clock.compare({scheme.name: call_of(workload, scheme) for scheme in schemes}, _SECONDS, _ROUNDS)

    by_name = clock.remembered(
        (__name__, str(torch.__version__), workload), [scheme.name for scheme in schemes], measure
    )
    return {scheme: by_name[scheme.name] for scheme in schemes}


def call_of(workload: Workload, scheme: Scheme) -> Callable[[], Any]:
    """The site's layers on one shaped input, with made-up weights."""
    kernel, integers, random = OneDnnInt8(), integers_of(scheme.precision.name), torch.Generator().manual_seed(0)
    floats = partial(torch.rand, generator=random)
    x, gain = floats(workload.input_shape), floats(workload.input_shape[-1])
    matrices = (torch.randint(-60, 60, shape, generator=random, dtype=torch.int8) for shape, _ in workload.layers)
    layers = [(kernel.prepare(matrix, None, ()), floats(len(matrix)), floats(len(matrix))) for matrix in matrices]

    def call() -> Any:
        rounded = kernel.as_bytes(rotated(torch.addcmul(gain, x, gain), rotation_for(integers)), integers)
        return [kernel.product(rounded, *layer, Epilogue()) for layer in layers]

    return call
