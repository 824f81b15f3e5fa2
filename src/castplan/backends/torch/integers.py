"""Torch's integer kernel, and its time for a site."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from castplan.core.precisions import INT8_FIXED, OF_BYTES, PREPACKED_INT8, Scheme
from castplan.kernels.kernel import Epilogue
from castplan.kernels.onednn_int8 import OneDnnInt8, as_rows
from castplan.ops.layers import Geometry
from castplan.process.timing import Clock
from castplan.search.shapes import Workload
from castplan.weights.layers import integers_of
from castplan.weights.shaping import rotated, rotation_for

_SECONDS, _ROUNDS = 0.06, 5


def available(device: torch.device, geometries: Iterable[Geometry] = ((),)) -> list[Scheme]:
    """Torch's kernels for integer weights and FP32 inputs are many times slower than FP32's, so they are left out."""
    is_supported = all(OneDnnInt8().supports(geometry, INT8_FIXED, device) for geometry in geometries)
    return [Scheme(precision, PREPACKED_INT8) for precision in OF_BYTES if is_supported]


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
    x, is_image = floats(workload.input_shape), bool(workload.layers[0].geometry)
    gain = floats(x.shape[1], 1, 1) if is_image else floats(x.shape[-1])
    x = x.contiguous(memory_format=torch.channels_last) if is_image else x

    def layer_of(shape: Sequence[int], geometry: Geometry) -> Callable[[Any], Any]:
        stored = torch.randint(-60, 60, shape, generator=random, dtype=torch.int8)
        rest = kernel.prepare(as_rows(stored), None, ()), floats(len(stored)), floats(len(stored)), Epilogue()
        return lambda x: kernel.convolution(x, shape, geometry, *rest) if geometry else kernel.product(x, *rest)

    layers = [layer_of(*layer) for layer in workload.layers]

    def call() -> Any:
        rounded = kernel.as_bytes(rotated(torch.addcmul(gain, x, gain), rotation_for(integers)), integers)
        return [layer(rounded) for layer in layers]

    return call
