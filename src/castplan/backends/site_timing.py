"""Times each scheme of a site in a small graph, in the runtime itself. What was measured before is read from disk."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import onnx_ir as ir
import torch

from castplan.backends.runtimes import Session
from castplan.base.scratch import Scratch
from castplan.core.precisions import Inputs, Integers, Scheme
from castplan.inputs.samples import Batch
from castplan.onnxlib.integers import DOMAIN
from castplan.onnxlib.nodes import FLOAT, NodeWriter
from castplan.ops.layers import Geometry
from castplan.process.timing import Clock
from castplan.search.shapes import Workload
from castplan.weights.layers import attributes_of, convolution_attributes
from castplan.weights.shaping import rotation_for

_OPSET = 18


class SiteTimer:
    def __init__(self, runtime: Any, open_file: Callable[[Path], Session], clock: Clock) -> None:
        """`runtime` is a backend's module `integers`."""
        self._runtime, self._open_file, self._clock = runtime, open_file, clock

    def seconds(self, workload: Workload, schemes: Sequence[Scheme]) -> dict[Scheme, float]:
        """Each scheme's time for the site, with its weights already in the processor's cache."""
        key = self._runtime.__name__, self._runtime.VERSION, workload
        by_name = self._clock.remembered(
            key, [scheme.name for scheme in schemes], partial(self._time, workload, schemes)
        )
        return {scheme: by_name[scheme.name] for scheme in schemes}

    def _time(self, workload: Workload, schemes: Sequence[Scheme]) -> Mapping[str, float]:
        batch, timers = Batch((torch.rand(workload.input_shape),), {}), {}
        with Scratch() as scratch, ExitStack() as sessions:
            for number, scheme in enumerate(schemes):
                (folder := scratch / str(number)).mkdir()
                session = self._open_file(self._runtime.write_sample(sample_of(workload, scheme), folder, scheme))
                sessions.callback(session.close)
                timers[scheme.name] = partial(session.least_time, batch)
            return self._clock.least_of(timers)


def sample_of(workload: Workload, scheme: Scheme) -> ir.Model:
    """The site's layers on one input, with made-up weights. It takes and gives FP32."""
    sample, precision = _Sample(), scheme.precision
    is_image, width = any(layer.geometry for layer in workload.layers), workload.layers[0].shape[1]
    sizes = [f"size{axis}" if axis != (1 if is_image else 2) else width for axis in range(len(workload.input_shape))]
    x = given = ir.val("x", FLOAT, sizes)
    if precision.integers and precision.integers.inputs is not Inputs.FP32:  # Most such inputs are shaped.
        x = sample.shaped(given, precision.integers, width, is_image)
    results = [sample.layer(x, shape, geometry, scheme) for shape, geometry in workload.layers]
    graph = ir.Graph(
        [given], results, nodes=sample.nodes, initializers=sample.weights, opset_imports={"": _OPSET}, name="site"
    )
    return ir.Model(graph, ir_version=10)


class _Sample(NodeWriter):
    def __init__(self) -> None:
        super().__init__()
        self.weights: list[ir.Value] = []
        self._random = numpy.random.default_rng(0)

    def shaped(self, given: ir.Value, integers: Integers, width: int, is_image: bool) -> ir.Value:
        x = self.op("Mul", given, self._floats(width, 1, 1) if is_image else self._floats(width))
        x = x if is_image else self.plus(x, self._floats(width))
        if (rotation := rotation_for(integers)) is not None:
            rotated = self.op("MatMul", self.op("Reshape", x, self.whole(-1, len(rotation))), self._weight(rotation))
            x = self.op("Reshape", rotated, self.op("Shape", given, dtype=ir.DataType.INT64))
        x.shape = given.shape
        return x

    def layer(self, x: ir.Value, shape: Sequence[int], geometry: Geometry, scheme: Scheme) -> ir.Value:
        precision = scheme.precision
        numbers, bias = self._random.integers(-60, 60, shape, "int8"), self._floats(shape[0])
        if not (integers := precision.integers):
            matrix = self._weight(torch.from_numpy(numbers).to(getattr(torch, precision.weights)))
            inside = ir.tensor(torch.empty(0, dtype=getattr(torch, precision.arithmetic))).dtype
            x, matrix, bias = (self.cast(operand, inside) for operand in (x, matrix, bias))
            convolution = convolution_attributes(geometry) if geometry else {}
            return self.cast(self.float_layer(x, matrix, bias, convolution, is_linear=True))
        stored = self._weight(numbers if integers.bits == 8 else numbers[:, ::2].copy().view(numpy.uint8))
        groups = shape[1] // (integers.group or shape[1])
        scales = self._floats(shape[0], groups, dtype="float16" if integers.group else "float32")
        attributes = attributes_of(precision.name, geometry) | ({} if geometry else {"kernel": scheme.kernel})
        return self.op("Convolution" if geometry else "Linear", x, stored, scales, bias, domain=DOMAIN, **attributes)

    def _floats(self, *shape: int, dtype: str = "float32") -> ir.Value:
        return self._weight((self._random.random(shape, numpy.float32) + 0.5).astype(dtype))

    def _weight(self, array: numpy.ndarray | torch.Tensor) -> ir.Value:
        tensor = ir.tensor(array, name=f"weight{len(self.weights)}")
        self.weights.append(ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor))
        return self.weights[-1]
