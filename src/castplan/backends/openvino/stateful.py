"""Gives a decoder the form in which OpenVINO keeps its cache in place: whole attention ops, and state."""

from typing import Any

import numpy

from castplan.backends.openvino.translate import source_of
from castplan.base.generation import PAST, PRESENT
from castplan.base.openvino_import import import_openvino

openvino = import_openvino()
ops = openvino.opset13

BEAMS = "beam_idx"


def fuse_attention(model: Any) -> None:
    """Finds softmax(scale * query @ key.T + mask) @ value, with or without the scale and the mask."""
    for softmax in [layer for layer in model.get_ordered_ops() if layer.get_type_name() == "Softmax"]:
        readers = list(softmax.output(0).get_target_inputs())
        summed = source_of(softmax)
        has_mask = summed.get_type_name() == "Add"
        scores = source_of(summed) if has_mask else summed
        rank = softmax.get_output_partial_shape(0).rank
        if len(readers) != 1 or readers[0].get_index() or rank != 4 or softmax.get_attributes()["axis"] not in (-1, 3):
            continue
        mixed = readers[0].get_node()
        if not (_is_plain_matmul(mixed) and _is_plain_matmul(scores) and _swaps_last_axes(source_of(scores, 1))):
            continue
        query, scale = scores.input_value(0), ops.constant(numpy.float32(1))
        if query.get_node().get_type_name() == "Multiply" and _is_number(source_of(query.get_node(), 1)):
            query, scale = query.get_node().input_values()
        mask = summed.input_value(1) if has_mask else None
        key, value = source_of(scores, 1).input_value(0), mixed.input_value(1)
        whole = ops.scaled_dot_product_attention(query, key, value, mask, scale)
        whole.set_friendly_name(mixed.get_friendly_name())
        mixed.output(0).replace(whole.output(0))


def with_state(model: Any) -> Any:
    """The cache becomes state, whose rows a beam search reorders. The keys and values of an encoder are made once."""
    inputs = {port.get_any_name(): port.get_node() for port in model.inputs}
    outputs = {port.get_any_name(): port.get_node() for port in model.outputs}
    beams = ops.parameter([-1], numpy.int32, name=BEAMS)
    beams.output(0).get_tensor().set_names({BEAMS})
    rows = ops.gather(ops.shape_of(model.inputs[0].get_node()), [0], 0)
    sinks = []
    for name in [name for name in outputs if name.startswith(PRESENT)]:
        result, past_name = outputs.pop(name), name.replace(PRESENT, PAST)
        present, past = result.input_value(0), inputs.pop(past_name, None)
        shape = (present if past is None else past.output(0)).get_partial_shape()
        variable = _variable(past_name + name, shape)
        if past is None:
            readers, held = present.get_target_inputs(), ops.read_value(present, variable)
            for reader in readers:
                reader.replace_source_output(held.output(0))
            present = held.output(0)
        else:
            sizes = ops.concat([rows, ops.constant([shape[1].get_length(), 0, shape[3].get_length()], numpy.int64)], 0)
            held = ops.read_value(ops.broadcast(ops.constant(numpy.float32(0)), sizes), variable)
            past.output(0).replace(ops.gather(held, beams, 0).output(0))
        sinks.append(ops.assign(present.get_node(), variable))
        model.remove_result(result)
    return openvino.Model(list(outputs.values()), sinks, [*inputs.values(), beams], model.get_friendly_name())


def _variable(name: str, shape: Any) -> Any:
    info = openvino.op.util.VariableInfo()
    info.variable_id, info.data_shape, info.data_type = name, shape, openvino.Type.f32
    return openvino.op.util.Variable(info)


def _is_plain_matmul(layer: Any) -> bool:
    return layer.get_type_name() == "MatMul" and not any(layer.get_attributes().values())


def _swaps_last_axes(layer: Any) -> bool:
    order = source_of(layer, 1) if layer.get_type_name() == "Transpose" else None
    return order is not None and order.get_type_name() == "Constant" and order.get_data().tolist() == [0, 1, 3, 2]


def _is_number(layer: Any) -> bool:
    return layer.get_type_name() == "Constant" and layer.get_data().ndim == 0
