"""Makes a model give NaN for an index that is out of range, where OpenVINO would read zeros or other memory.

A failure would have a message, but on one thread OpenVINO's `infer()` answers it with the outputs of the call before.
It would also leave every size unknown until the model runs. So a model fails only where NaN cannot get out.
"""

import math
from collections.abc import Collection, Iterable
from functools import reduce
from typing import Any

import numpy

from castplan.backends.openvino.ends import add_to, ends_of
from castplan.backends.openvino.translate import bodies_of, is_weight, source_of
from castplan.base.openvino_import import import_openvino

openvino = import_openvino()
ops = openvino.opset13

_BY_ONE_AXIS = {"Gather": 2, "ScatterUpdate": 3, "ScatterElementsUpdate": 3, "GatherElements": None}  # The axis's port.
_BY_SEVERAL_AXES = ("GatherND", "ScatterNDUpdate")
_LARGEST_INDEX = numpy.float32(2**31)  # The CPU plugin keeps only the low 32 bits of an integer.
_FAILURE = "An index is out of range"


def check_indices(model: Any, is_body: bool = False, fails: bool = False, spared: Collection[str] = ()) -> None:
    """Adds the checks to the model. The `spared` inputs have their own check.

    A branch or a loop has only its own results to answer with, so it fails instead of giving NaN. So does a model
    with `fails`, which is for logits, since a sampler would turn NaN into tokens.
    """
    layers, faults = model.get_ordered_ops(), []
    integer_inputs, read_values = _inputs_behind(layers, integers_only=True), _inputs_behind(layers)
    wide_inputs: dict[str, Any] = {}
    for layer in layers:
        for body in bodies_of(layer):
            check_indices(body, is_body=True)
        if layer.get_type_name() not in (*_BY_ONE_AXIS, *_BY_SEVERAL_AXES) or is_weight(index := source_of(layer, 1)):
            continue
        if index.get_friendly_name() in spared:
            continue
        # Positions that follow from sizes alone can outgrow a table, but not a tensor that has those sizes.
        if read_values[index.get_name()] or not read_values[source_of(layer).get_name()]:
            faults.append(_brought_into_range(layer))
            wide_inputs |= integer_inputs[index.get_name()]
    faults += [_is_too_wide(given) for given in wide_inputs.values() if not is_body]
    if not faults:
        return
    is_faulty = reduce(ops.logical_or, faults)
    for end in ends_of(model):
        if end.get_element_type().is_real() and not (is_body or fails):
            add_to(end, ops.select(is_faulty, numpy.float32(math.nan), numpy.float32(0)))
        else:
            _fail_at(end, is_faulty)
    model.validate_nodes_and_infer_types()


def check_at(ports: Iterable[Any], layer: Any) -> None:
    """Makes the model fail at these ports if one of the layer's indices is out of range."""
    is_faulty = _brought_into_range(layer)
    for port in ports:
        _fail_at(port, is_faulty)


def _brought_into_range(layer: Any) -> Any:
    """Gives whether any of the layer's indices was out of range."""
    indices = layer.input_value(1)
    sizes = ops.convert(_sizes_indexed_by(layer), indices.get_element_type())
    is_outside = ops.logical_or(ops.greater_equal(indices, sizes), ops.less(indices, ops.negative(sizes)))
    # Gather reads zeros, and patterns for tables expect its indices as they are.
    if layer.get_type_name() != "Gather":
        zero = ops.constant(0, indices.get_element_type())
        layer.input(1).replace_source_output(ops.select(is_outside, zero, indices).output(0))
    return _any(is_outside)


def _sizes_indexed_by(layer: Any) -> Any:
    kind, known = layer.get_type_name(), layer.get_input_partial_shape(0)
    # The shape of a table is written out, because a second reader would keep its cast from being fused.
    shape = ops.constant(list(known.to_shape()), numpy.int64) if known.is_static else ops.shape_of(layer.input_value(0))
    if kind in _BY_ONE_AXIS:
        port = _BY_ONE_AXIS[kind]
        return ops.gather(shape, layer.get_attributes()["axis"] if port is None else layer.input_value(port), 0)
    first = ops.constant([layer.get_attributes().get("batch_dims", 0)], numpy.int64)
    count = ops.gather(ops.shape_of(layer.input_value(1)), [-1], 0)
    return ops.slice(shape, first, ops.add(first, count), [1])


def _is_too_wide(given: Any) -> Any:
    """Whether an input holds a number beyond 32 bits. A cast that reads the input itself still sees all 64."""
    return _any(ops.greater_equal(ops.abs(ops.convert(given, numpy.float32)), _LARGEST_INDEX))


def _any(flags: Any) -> Any:
    return ops.reduce_logical_or(ops.reshape(flags, [-1], False), [0])


def _fail_at(end: Any, is_faulty: Any) -> None:
    """OpenVINO has no assertion, but a reshape can fail, and the message then has its name."""
    length = ops.select(is_faulty, numpy.array([2]), numpy.array([1]))
    zeros = ops.broadcast(ops.constant(numpy.float32(0)), length)
    zero = ops.reshape(zeros, ops.constant([], numpy.int64), False)
    zero.set_friendly_name(_FAILURE)
    add_to(end, zero)


def _inputs_behind(layers: list[Any], integers_only: bool = False) -> dict[str, dict[str, Any]]:
    """For each layer, the inputs whose values it is computed from. `integers_only` follows 64-bit integers alone."""
    found: dict[str, dict[str, Any]] = {}
    for layer in layers:
        kind, name = layer.get_type_name(), layer.get_name()
        found[name] = {name: layer} if kind in ("Parameter", "ReadValue") else {}
        for value in () if kind == "ShapeOf" else layer.input_values():
            found[name] |= found[value.get_node().get_name()]
        if integers_only and not any(output.get_element_type() == openvino.Type.i64 for output in layer.outputs()):
            found[name] = {}
    return found
