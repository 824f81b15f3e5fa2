"""Replaces a model's random numbers with fixed ones, so that two runs in any two runtimes can be compared."""

from typing import Any

import numpy
import onnx_ir as ir

from ..base.errors import CastplanError
from .kernels import SIGNATURE

_DRAWS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
_PERIOD = 65_521  # It is prime, so that no axis repeats it in step.


def draws_noise(model: ir.Model) -> bool:
    return any(map(_is_random, model.graph.all_nodes()))


def with_fixed_noise(model: ir.Model) -> ir.Model:
    """A copy in which the nth random node repeats the nth table. The model itself, if it has no such node."""
    if not draws_noise(model):
        return model
    model = model.clone()
    random = list(filter(_is_random, model.graph.all_nodes()))
    random.sort(key=lambda node: node.name or "")  # Sorting a graph may reorder them.
    for number, node in enumerate(random):
        _fix(node, number, model.opset_imports[""])
    return model


def _is_random(node: ir.Node) -> bool:
    return node.domain == "" and node.op_type in _DRAWS


def _fix(node: ir.Node, number: int, opset: int) -> None:
    if node.op_type == "Multinomial" or opset < 11:
        raise CastplanError(
            f"The node {node.name or node.outputs[0].name} ({node.op_type}, opset {opset}) draws random numbers that "
            "cannot be made the same for FP32 and for the result. Draw them outside the model, and pass them in."
        )
    tape, options, generator = ir.tape.Tape(), node.attributes, numpy.random.default_rng(number)

    def constant(value: Any, dtype: Any = numpy.int64) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(numpy.asarray(value, dtype))})

    if "Normal" in node.op_type:
        table = generator.normal(options.get_float("mean", 0.0), options.get_float("scale", 1.0), _PERIOD)
    else:
        table = generator.uniform(options.get_float("low", 0.0), options.get_float("high", 1.0), _PERIOD)
    shape = tape.op("Shape", node.inputs) if node.inputs else constant(options["shape"].as_ints())
    places = tape.op("Range", [constant(0), tape.op("ReduceProd", [shape], {"keepdims": 0}), constant(1)])
    drawn = tape.op("Gather", [constant(table, numpy.float32), tape.op("Mod", [places, constant(_PERIOD)])])
    noise = tape.op("Reshape", [drawn, shape])
    if node.op_type == "Bernoulli":
        noise = tape.op("Less", [noise, tape.op("Cast", node.inputs, {"to": ir.DataType.FLOAT})])
    (old,), like = node.outputs, node.inputs[0] if node.inputs else None
    dtype = options.get_int("dtype") or old.dtype or (like and like.dtype) or ir.DataType.FLOAT
    new = tape.op("Cast", [noise], {"to": int(dtype)})
    for position, added in enumerate(tape.nodes):
        added.outputs[0].name = added.name = f"fixed_noise/{number}/{position}"
    tape.nodes[-1].meta.update({key: value for key, value in node.meta.items() if key != SIGNATURE})
    new.meta.update(old.meta)
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, [old], [new])
