"""Keeps a model's random numbers random.

OpenVINO merges random layers that look alike, even the two from which it makes one normal number. It may also draw
numbers of a fixed shape only once, as it loads. Seeds would part the layers, but would repeat the same numbers in every
process. So each layer's lower bound gets a zero of its own, which is computed from an input.
"""

from typing import Any

import numpy

from castplan.backends.openvino.ranks import drop_first_axis
from castplan.backends.openvino.signs import corner_sign
from castplan.base.openvino_import import import_openvino

ops = import_openvino().opset13


def keep_random(model: Any) -> None:
    """`model` is a whole one, or the body of a branch or a loop."""
    for number, layer in enumerate(model.get_ordered_ops()):
        if layer.get_type_name() == "RandomUniform" and model.get_parameters():
            sign = corner_sign(model.get_parameters()[0].output(0))
            zero = ops.minimum(ops.add(sign, numpy.float32(number)), numpy.float32(0))
            least = ops.add(layer.input_value(1), ops.convert(zero, layer.get_element_type()))
            layer.input(1).replace_source_output(least.output(0))
            if layer.get_output_partial_shape(0).rank == 0:  # The CPU's kernel gives NaN for such a shape.
                layer.input(0).replace_source_output(ops.constant(numpy.array([1])).output(0))
                drop_first_axis(layer)
