"""Keeps the layers that OpenVINO fuses in FP32, for a loader that passes no options.

A fused layer, such as attention with its cache, loses the mark "precise". But after fusing, the CPU plugin itself marks
everything that the angles of a rotary embedding are computed from. So the model gets a tiny rotary embedding whose
angles depend on all its outputs, and whose result is multiplied by zero.
"""

from functools import reduce
from typing import Any

import numpy

from castplan.backends.openvino.ends import add_to, ends_of
from castplan.backends.openvino.ranks import drop_first_axis
from castplan.backends.openvino.signs import corner_sign
from castplan.backends.openvino.translate import source_of
from castplan.base.openvino_import import import_openvino

openvino = import_openvino()
ops = openvino.opset13

_WIDTH = 32


def anchor_in_fp32(model: Any) -> None:
    if not model.get_variables():
        for layer in model.get_ordered_ops():
            if layer.get_type_name() == "ScaledDotProductAttention" or _ends_attention(layer):
                _keep_in_parts(layer)
    ends = ends_of(model)
    x = ops.broadcast(reduce(ops.add, (corner_sign(end.get_source_output()) for end in ends)), [1, 1, 1, _WIDTH])

    first, second = ops.variadic_split(x, 3, [_WIDTH // 2, -1]).outputs()
    turned = ops.concat([ops.multiply(second, numpy.float32(-1)), first], -1)
    rotated = ops.add(ops.multiply(x, ops.cos(x)), ops.multiply(turned, ops.sin(x)))
    add_to(ends[0], ops.multiply(ops.reduce_sum(rotated, [0, 1, 2, 3]), numpy.float32(0)))


def _ends_attention(layer: Any) -> bool:
    """Whether this is the product of a softmax and the values. `keep_attention_in_parts` put a clamp between them."""
    if layer.get_type_name() != "MatMul" or any(port.get_partial_shape().rank != 4 for port in layer.inputs()):
        return False
    weights = source_of(layer)
    return weights.get_type_name() == "Clamp" and source_of(weights).get_type_name() == "Softmax"


def _keep_in_parts(attention: Any) -> None:
    """In a model with no cache, OpenVINO compiles attention into a kernel that ignores all marks, but not at rank 5."""
    for port in attention.inputs()[:3]:
        port.replace_source_output(ops.unsqueeze(port.get_source_output(), 0).output(0))
    drop_first_axis(attention)
