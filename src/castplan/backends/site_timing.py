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
from castplan.core.precisions import Inputs, Scheme
from castplan.inputs.samples import Batch
from castplan.onnxlib.integers import DOMAIN, FLOAT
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
        """With the weights in the cache."""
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
    """The site's layers on one input, with made-up weights."""
    random, tape, integers = numpy.random.default_rng(0), ir.tape.Tape(), scheme.precision.integers
    is_image, width = any(layer.geometry for layer in workload.layers), workload.layers[0].shape[1]
    sizes = [f"size{axis}" if axis != (1 if is_image else 2) else width for axis in range(len(workload.input_shape))]
    x = given = ir.val("x", FLOAT, sizes)

    def weight(array: numpy.ndarray | torch.Tensor) -> ir.Value:
        return tape.initializer(ir.tensor(array), f"weight{len(tape.initializers)}")

    def floats(*shape: int) -> ir.Value:
        return weight(random.random(shape, numpy.float32) + 0.5)

    if integers and integers.inputs is not Inputs.FP32:  # Most such inputs are shaped.
        x = tape.op("Mul", [x, floats(width, 1, 1) if is_image else floats(width)])
        x = x if is_image else tape.op("Add", [x, floats(width)])
        if (rotation := rotation_for(integers)) is not None:
            blocks = tape.op("Reshape", [x, weight(numpy.array([-1, len(rotation)]))])
            x = tape.op("Reshape", [tape.op("MatMul", [blocks, weight(rotation.numpy())]), tape.op("Shape", [given])])
        x.type, x.shape = given.type, given.shape
    results = []
    for shape, geometry in workload.layers:
        numbers, bias = random.integers(-60, 60, shape, numpy.int8), floats(shape[0])
        attributes = attributes_of(scheme.precision.name, geometry) if integers else {}
        if integers:
            stored = numbers if integers.bits == 8 else numbers[:, ::2].copy().view(numpy.uint8)
            scales = random.random((shape[0], width // (integers.group or width)), numpy.float32) + 0.5
            operands = [x, weight(stored), weight(scales.astype(numpy.float16) if integers.group else scales), bias]
            attributes |= {} if geometry else {"kernel": scheme.kernel}
            results.append(tape.op("Convolution" if geometry else "Linear", operands, attributes, domain=DOMAIN))
            continue
        matrix = torch.from_numpy(numbers).to(getattr(torch, scheme.precision.weights))
        results.append(_float_layer(tape, x, weight(matrix), bias, geometry, scheme.precision.arithmetic))
    for number, result in enumerate(results):
        result.name, result.type = f"y{number}", ir.TensorType(FLOAT)
    graph = ir.Graph(
        [given], results, nodes=tape.nodes, initializers=tape.initializers, opset_imports={"": _OPSET}, name="site"
    )
    return ir.Model(graph, ir_version=10)


def _float_layer(tape: Any, x: ir.Value, matrix: ir.Value, bias: ir.Value, geometry: Geometry, dtype: str) -> ir.Value:
    """It takes and gives FP32, whatever the `dtype` of its arithmetic."""
    inside = ir.tensor(torch.empty(0, dtype=getattr(torch, dtype))).dtype

    def op(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        result = tape.op(op_type, inputs, attributes)
        result.name, result.type = f"value{len(tape.nodes)}", ir.TensorType(attributes.get("to", inside))
        return result

    x, matrix, bias = (each if each.dtype == inside else op("Cast", each, to=inside) for each in (x, matrix, bias))
    if geometry:
        result = op("Conv", x, matrix, bias, **convolution_attributes(geometry))
    else:
        result = op("Add", op("MatMul", x, op("Transpose", matrix, perm=[1, 0])), bias)
    return result if inside == FLOAT else op("Cast", result, to=FLOAT)
