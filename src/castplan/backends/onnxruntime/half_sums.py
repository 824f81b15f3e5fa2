"""Keeps a file within the tolerance on ARM CPUs, where ONNX Runtime sums a float16 product in float16.

Rounding after every term would take minutes on a real model. So it is done for some of each product's results, and all
its results are then given an error of that size.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy
import onnx_ir as ir

from castplan.inputs.arrays import as_tensor
from castplan.metrics.outputs import compare
from castplan.onnxlib.interpreter import Interpreter
from castplan.onnxlib.kernels import Kernels
from castplan.onnxlib.noise import with_fixed_noise

_PRODUCTS = ("MatMul", "Gemm", "Conv")
_SHARE_OF_TOLERANCE = 0.5  # Errors add as squares, so this leaves the plan's own error 0.87 of it.
_RESULTS_TRIED = 256  # They give the size of a product's error to about a tenth.


def widen_harmful_sums(model: ir.Model, feeds: Mapping[str, Any], limit: float) -> list[str]:
    """Changes as few products to FP32 arithmetic as it takes, the least exact first. Gives a note if there are any."""
    products = {_name_of(node): node for node in model.graph.all_nodes() if _sums_float16(node)}
    if not products or limit == math.inf:
        return []
    twin = with_fixed_noise(model)
    kernels = _HalfSums(twin.opset_imports)

    def outputs(in_half: Collection[str]) -> dict[str, Any]:
        kernels.in_half = in_half
        given = {value: feeds[str(value.name)] for value in twin.graph.inputs if value.name in feeds}
        results = zip(twin.graph.outputs, Interpreter(kernels).run(twin.graph, given), strict=True)
        return {str(value.name): as_tensor(result) for value, result in results if _holds_floats(result)}

    def error_with(in_half: Collection[str]) -> float:
        return compare(exact, outputs(in_half), "auto").error

    exact, allowed = outputs(()), _SHARE_OF_TOLERANCE * limit
    if (error := error_with(products)) <= allowed:
        return []
    ranked = sorted(kernels.errors, key=kernels.errors.__getitem__, reverse=True)
    count = 1 + bisect_left(range(1, len(ranked)), True, key=lambda count: error_with(ranked[count:]) <= allowed)
    for name in ranked[:count]:
        _widen(products[name])
    return [
        f"{count} of {len(products)} float16 products compute in FP32 in this file, because ONNX Runtime on ARM CPUs "
        f'sums them in float16, which would add an error of about {error:.0e}. For a GPU, save with device="cuda".'
    ]


class _HalfSums(Kernels):
    def __init__(self, opsets: Mapping[str, int]) -> None:
        super().__init__(opsets)
        self.in_half: Collection[str] = ()
        self.errors: dict[str, float] = {}  # Each product's own relative error.

    def run(self, node: ir.Node, inputs: Sequence[Any], rounds: bool = True) -> list[Any]:
        results = super().run(node, inputs, rounds)
        if _name_of(node) not in self.in_half or not all(array.size for array in (*inputs[:2], *results)):
            return results
        random = numpy.random.default_rng(list(_name_of(node).encode()))
        with numpy.errstate(all="ignore"):
            gain, spread = _distortion(*_some_terms(node, inputs[0], inputs[1], random))
            self.errors[_name_of(node)] = math.hypot(gain - 1, spread)
            result = results[0].astype(numpy.float32)
            size = numpy.sqrt((numpy.square(result) + numpy.square(result).mean()) / 2)
            noise = random.standard_normal(result.shape, numpy.float32)
            return [numpy.asarray(gain * result + spread * size * noise, numpy.float16)]


def _distortion(left: Any, right: Any) -> tuple[float, float]:
    """The factor by which the rounded sums fall short, and the relative size of the error that remains."""
    terms = left.astype(numpy.float32) * right.astype(numpy.float32)
    exact = terms.sum(-1, numpy.float64)
    rounded = numpy.cumsum(terms.astype(numpy.float16), -1)[:, -1].astype(numpy.float64)
    if not numpy.isfinite(rounded).all():
        return 1.0, math.inf
    if not exact.any():
        return 1.0, 0.0
    gain = float(rounded @ exact / (exact @ exact))
    return gain, float(numpy.linalg.norm(rounded - gain * exact) / numpy.linalg.norm(exact))


def _some_terms(node: ir.Node, left: Any, right: Any, random: numpy.random.Generator) -> tuple[Any, Any]:
    """The two factors of each term, with a row for each of some results."""

    def some_rows(array: Any) -> Any:
        return array[tuple(random.integers(size, size=_RESULTS_TRIED) for size in array.shape[:-1])]

    if node.op_type == "Conv":  # A stride changes which pixels meet a filter, but not what they are like.
        window = right.shape[1:]
        starts = (random.integers(size, size=(_RESULTS_TRIED, *[1] * len(window))) for size in left.shape[1:])
        axes = enumerate(zip(starts, numpy.indices(window), left.shape[1:], strict=True))
        places = ((start * (axis > 0) + offset) % size for axis, (start, offset, size) in axes)
        images = random.integers(len(left), size=(_RESULTS_TRIED, *[1] * len(window)))
        return left[(images, *places)].reshape(_RESULTS_TRIED, -1), some_rows(right.reshape(len(right), -1))
    left = left.T if node.attributes.get_int("transA") else numpy.atleast_2d(left)
    right = numpy.atleast_2d(right) if node.attributes.get_int("transB") or right.ndim == 1 else right.swapaxes(-1, -2)
    return some_rows(left), some_rows(right)


def _widen(node: ir.Node) -> None:
    """Its weights stay float16. ONNX Runtime widens them as it loads the file."""
    result, name = node.outputs[0], _name_of(node)
    casts = [ir.node("Cast", [operand], {"to": ir.DataType.FLOAT}) for operand in filter(None, node.inputs)]
    wide = ir.node(node.op_type, [cast.outputs[0] for cast in casts], dict(node.attributes), name=node.name)
    narrow = ir.node("Cast", wide.outputs, {"to": ir.DataType.FLOAT16})
    for number, (made, like) in enumerate(zip((*casts, wide), (*filter(None, node.inputs), result), strict=True)):
        value = made.outputs[0]
        value.name, value.type, value.shape = f"{name}/wide{number}", ir.TensorType(ir.DataType.FLOAT), like.shape
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [*casts, wide, narrow], [result], narrow.outputs)


def _sums_float16(node: ir.Node) -> bool:
    return node.op_type in _PRODUCTS and node.domain == "" and node.outputs[0].dtype == ir.DataType.FLOAT16


def _name_of(node: ir.Node) -> str:
    return str(node.outputs[0].name)


def _holds_floats(result: Any) -> bool:
    return isinstance(result, numpy.ndarray) and result.dtype.kind == "f"
