"""Turns an ONNX model into an OpenVINO model."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir

from castplan.backends.openvino._compat import keep_unfolded, simplify
from castplan.backends.openvino.draws import keep_random
from castplan.base.errors import CastplanError
from castplan.base.openvino_import import import_openvino

openvino = import_openvino()


def translate(source: ir.Model, scratch: Path, change: Callable[[Any], None] = lambda model: None) -> Any:
    """`change` gets the model while its layers are still those of the ONNX graph."""
    ir.save(source, scratch / "model.onnx", external_data="model.data")
    try:
        model = openvino.Core().read_model(scratch / "model.onnx")
        for layer in layers_of(model):
            if widens_a_weight(layer):
                keep_unfolded(layer)
            _absorb_transposed_weight(layer)
        for part in (model, *(body for layer in layers_of(model) for body in bodies_of(layer))):
            keep_random(part)
        change(model)
        simplify(model)
    except (RuntimeError, openvino.frontend.OpConversionFailure, openvino.frontend.GeneralFailure) as error:
        cause = " ".join(line for line in str(error).splitlines() if " src/" not in line)
        raise CastplanError(
            f"The openvino format cannot hold this model ({' '.join(cause.split())}). Formats that can: onnx, pt2."
        ) from error
    # Simplifying can leave the names of removed values on a port, and OpenVINO would then report any one of them.
    for port, value in zip((*model.inputs, *model.outputs), (*source.graph.inputs, *source.graph.outputs), strict=True):
        port.get_tensor().set_names({value.name})
    return model


def layers_of(model: Any) -> Iterator[Any]:
    """In the order of the graph, and in branches and loops too."""
    for layer in model.get_ordered_ops():
        for body in bodies_of(layer):
            yield from layers_of(body)
        yield layer


def bodies_of(layer: Any) -> list[Any]:
    if layer.get_type_name() == "If":
        return [layer.get_then_body(), layer.get_else_body()]
    return [layer.get_function()] if layer.get_type_name() in ("Loop", "TensorIterator") else []


def source_of(layer: Any, position: int = 0) -> Any:
    return layer.input_value(position).get_node()


def is_weight(layer: Any) -> bool:
    return layer.get_type_name() == "Constant" or widens_a_weight(layer)


def widens_a_weight(layer: Any) -> bool:
    return (
        layer.get_type_name() == "Convert"
        and source_of(layer).get_type_name() == "Constant"
        and layer.get_input_element_type(0) in (openvino.Type.f16, openvino.Type.bf16)
        and layer.get_output_element_type(0) == openvino.Type.f32
    )


def decodes_a_weight(layer: Any) -> bool:
    """Whether it multiplies stored integers by their scales, or reshapes what does."""
    if layer.get_type_name() == "Reshape":
        return decodes_a_weight(source_of(layer))
    if layer.get_type_name() != "Multiply" or (numbers := source_of(layer)).get_type_name() != "Convert":
        return False
    return source_of(numbers).get_type_name() == "Constant" and numbers.get_input_element_type(0).is_integral()


def _absorb_transposed_weight(layer: Any) -> None:
    """Otherwise the transpose would be folded, and a tied weight would be stored twice."""
    if layer.get_type_name() != "MatMul" or (transpose := source_of(layer, 1)).get_type_name() != "Transpose":
        return
    order = source_of(transpose, 1)
    if order.get_type_name() == "Constant" and order.get_data().tolist() == [1, 0]:
        layer.input(1).replace_source_output(transpose.input_value(0))
        layer.set_attribute("transpose_b", not layer.get_attributes()["transpose_b"])
