"""Makes a layer depend on a tensor at almost no cost, so that OpenVINO cannot treat it as a constant."""

from typing import Any

import numpy

from castplan.base.openvino_import import import_openvino

openvino = import_openvino()
ops = openvino.opset13


def corner_sign(tensor: Any) -> Any:
    """One finite number that depends on the tensor, even if that is empty or holds NaN."""
    rank = tensor.get_partial_shape().rank
    if rank.is_dynamic or rank == 0:
        tensor, rank = ops.reshape(tensor, [-1], False), openvino.Dimension(1)
    starts, ones = [0] * rank.get_length(), [1] * rank.get_length()
    is_positive = ops.greater(ops.convert(ops.slice(tensor, starts, ones, ones), numpy.float32), numpy.float32(0))
    return ops.reduce_sum(ops.convert(is_positive, numpy.float32), list(range(len(ones))))
