"""Gives an ONNX model the form that OpenVINO fuses: FP32 activations, and low weights that a cast widens.

OpenVINO's CPU plugin chooses each layer's arithmetic and casts by itself. A cast in the file would only stand between
layers that it could have fused.
"""

import copy

import onnx_ir as ir

from castplan.onnxlib.nodes import in_fp32

_LOW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_FP32 = ir.DataType.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype")

Planned = dict[str, ir.DataType | None]


def retype_to_fp32(model: ir.Model, keeps_io: bool = True) -> Planned:
    """Changes `model`, and returns the dtype that each computed value had, by its name and in the graph's order.

    With `keeps_io`, low inputs and outputs stay low.
    """
    graph = model.graph
    planned: Planned = {str(value.name): value.dtype for node in graph.all_nodes() for value in node.outputs}
    low_outputs = {
        position: value.dtype for position, value in enumerate(graph.outputs) if keeps_io and value.dtype in _LOW
    }
    for node in graph.all_nodes():
        _retype_node(node)
    for any_graph in model.graphs():
        for value in list(any_graph.initializers.values()):
            if value.const_value is not None and value.dtype in _LOW:
                _widen_weight(value, value.const_value)
        for value in any_graph.inputs:
            if value.dtype in _LOW and any_graph is graph and keeps_io:
                _read_through_cast(value)
            elif value.dtype in _LOW:
                _widen_type(value)
    for node in list(graph.all_nodes()):
        _drop_if_idle_cast(node)
    for position, dtype in low_outputs.items():
        wide = graph.outputs[position]
        name, wide.name = wide.name, f"{wide.name}/wide"
        planned[wide.name] = dtype
        graph.append(cast := ir.node("Cast", [wide], {"to": dtype}))
        cast.outputs[0].name, cast.outputs[0].type, cast.outputs[0].shape = name, ir.TensorType(dtype), wide.shape
        graph.outputs[position] = cast.outputs[0]
    return planned


def _retype_node(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if name in _TYPE_ATTRIBUTES and attribute.value in _LOW:
            node.attributes[name] = ir.AttrInt64(name, _FP32)
        elif attribute.type is ir.AttributeType.TENSOR and attribute.as_tensor().dtype in _LOW:
            node.attributes[name] = ir.AttrTensor(name, in_fp32(attribute.as_tensor()))
    for value in node.outputs:
        if value.dtype in _LOW:
            _widen_type(value)


def _widen_type(value: ir.Value) -> None:
    value.type = copy.deepcopy(value.type)  # A model's clone shares its types with it.
    value.dtype = _FP32


def _widen_weight(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    if len(tensor.shape) > 1:
        _read_through_cast(value)
    else:  # A bias or a scale takes no room, and OpenVINO's patterns expect a plain constant there.
        value.const_value = in_fp32(tensor)
        _widen_type(value)


def _read_through_cast(value: ir.Value) -> None:
    for number, (reader, position) in enumerate(list(value.uses())):
        # Each reader has its own cast, because OpenVINO keeps a weight low only if it can fuse the cast away.
        cast = ir.node("Cast", [value], {"to": _FP32})
        wide = cast.outputs[0]
        wide.name, wide.type, wide.shape = f"{value.name}/wide{number}", ir.TensorType(_FP32), value.shape
        reader.prepend(cast)
        reader.replace_input_with(position, wide)


def _drop_if_idle_cast(node: ir.Node) -> None:
    source = node.inputs[0] if node.op_type == "Cast" else None
    if source is None or node.graph is None or node.outputs[0].is_graph_output():
        return
    if source.dtype == _FP32 and node.attributes["to"].as_int() == _FP32:
        ir.convenience.replace_all_uses_with(node.outputs[0], source)
        node.graph.remove(node, safe=True)
