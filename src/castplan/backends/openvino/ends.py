"""The places just before a model's outputs, where a number can be added to them at next to no cost."""

from typing import Any

from castplan.backends.openvino.translate import is_weight, source_of
from castplan.base.openvino_import import import_openvino

openvino = import_openvino()
ops = openvino.opset13


def ends_of(model: Any) -> list[Any]:
    """For each output, the port that reads it. For logits it is the input of the head, which is far smaller."""
    return [_port_before(output.get_node()) for output in model.outputs]


def add_to(end: Any, number: Any) -> None:
    """`number` is one FP32 value. For booleans, anything but zero is true."""
    before = end.get_source_output()
    same_kind = ops.convert(number, before.get_element_type())
    after = (ops.logical_or if before.get_element_type() == openvino.Type.boolean else ops.add)(before, same_kind)
    if end.get_node().get_type_name() == "Result":
        after.output(0).get_tensor().set_names(before.get_names())
        before.get_tensor().set_names(set())
    end.replace_source_output(after.output(0))


def _port_before(result: Any) -> Any:
    """A head with a bias does not count, since the clamp that keeps its mark would not let NaN through."""
    head = source_of(result)
    is_head = head.get_type_name() == "MatMul" and is_weight(source_of(head, 1))
    return (head if is_head else result).input(0)
