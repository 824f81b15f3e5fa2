"""Saves an OpenVINO model with the mark "precise" on every layer that must not compute in bfloat16.

On a CPU with bfloat16 arithmetic OpenVINO lowers every layer that lacks the mark. Its Python API cannot set the mark,
so it is written into the XML.
"""

import errno
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import onnx_ir as ir

from castplan.backends.openvino._compat import drop_working_notes
from castplan.backends.openvino.retype import Planned
from castplan.backends.openvino.translate import decodes_a_weight, is_weight, layers_of, source_of, widens_a_weight
from castplan.base.characters import one_line
from castplan.base.openvino_import import import_openvino

openvino = import_openvino()

_HOLD_NO_ARITHMETIC = ("Constant", "Parameter", "Result")


def save_marked(model: Any, planned: Planned, path: Path, widens_once: bool) -> None:
    """With `widens_once`, the weights of matmuls become FP32 as the file loads. Otherwise they stay low in memory."""
    _name_uniquely(model)
    low = _low_layers(model, planned)
    for layer in list(layers_of(model)):
        if layer.get_friendly_name() not in low:
            _shield_from_bias_fusion(layer, widens_once)
            _use_first_version(layer)
    _name_uniquely(model)

    marks = {}
    for layer in layers_of(model):
        drop_working_notes(layer)
        if widens_a_weight(layer):
            readers = {port.get_node().get_type_name() for port in layer.output(0).get_target_inputs()}
            if not widens_once or readers == {"Gather"}:
                marks[layer.get_friendly_name()] = "decompression"
        elif layer.get_type_name() not in _HOLD_NO_ARITHMETIC and layer.get_friendly_name() not in low:
            marks[layer.get_friendly_name()] = "precise"
    try:
        openvino.save_model(model, path, compress_to_fp16=False)
    except RuntimeError as error:
        raise OSError(errno.ENOSPC, " ".join(str(error).split())) from error  # It does not say what the system said.
    tree = ElementTree.parse(path)
    for element in tree.iter("layer"):
        if mark := marks.get(element.attrib["name"]):
            found = element.find("rt_info")
            attributes = ElementTree.SubElement(element, "rt_info") if found is None else found
            ElementTree.SubElement(attributes, "attribute", name=mark, version="0")
    tree.write(path, encoding="utf-8", xml_declaration=True)


def keep_attention_in_parts(planned: Planned, model: Any) -> None:
    """Fused attention has no mark. A clamp without bounds after the softmax prevents that, if it comes early."""
    low = {name for name, dtype in planned.items() if dtype == ir.DataType.BFLOAT16}
    for layer in list(layers_of(model)):
        if layer.get_type_name() == "Softmax" and not low & layer.output(0).get_names():
            for reader in layer.output(0).get_target_inputs():
                if reader.get_node().get_type_name() == "MatMul":
                    reader.replace_source_output(openvino.opset1.clamp(layer, -math.inf, math.inf).output(0))


def _name_uniquely(model: Any) -> None:
    taken: set[str] = set()
    for number, layer in enumerate(layers_of(model)):
        name = one_line(layer.get_friendly_name())  # XML cannot hold control characters.
        name = f"{name} #{number}" if name in taken else name
        layer.set_friendly_name(name)
        taken.add(name)


def _low_layers(model: Any, planned: Planned) -> set[str]:
    """The names of the layers that the plan has in bfloat16."""
    order = {name: position for position, name in enumerate(planned)}
    low: set[str] = set()
    for layer in reversed(list(layers_of(model))):
        # A result that has several names took the later ones from ops that did nothing and were removed.
        if names := [name for output in layer.outputs() for name in output.get_names() if name in order]:
            is_low = planned[min(names, key=order.__getitem__)] == ir.DataType.BFLOAT16
        else:  # This layer is a part of an ONNX op, which ends in the layers that read it.
            readers = [port.get_node() for output in layer.outputs() for port in output.get_target_inputs()]
            is_low = bool(readers) and all(reader.get_friendly_name() in low for reader in readers)
        if is_low:
            low.add(layer.get_friendly_name())
    return low


def _shield_from_bias_fusion(layer: Any, widens_once: bool) -> None:
    """OpenVINO replaces a matmul and its bias or factor with a new layer, which has no mark.

    A clamp without bounds between them prevents that. All three still become one kernel, at a later stage. But the
    fastest kernel for FP32 weights can fuse nothing, so for those the shield is the result's maximum with itself.
    """
    if layer.get_type_name() != "MatMul":
        return
    # Behind a `FakeQuantize` the product is of bytes, and needs no mark.
    is_compressed = decodes_a_weight(source_of(layer, 1)) and source_of(layer).get_type_name() != "FakeQuantize"
    if not is_compressed and not is_weight(source_of(layer, 1)):
        return
    readers = list(layer.output(0).get_target_inputs())
    if len(readers) != 1 or readers[0].get_node().get_type_name() not in ("Add", "Subtract", "Multiply"):
        return
    if not any(is_weight(value.get_node()) for value in readers[0].get_node().input_values()):
        return
    if is_compressed or (widens_a_weight(source_of(layer, 1)) and not widens_once):
        shield = openvino.opset1.clamp(layer, -math.inf, math.inf)
    else:
        shield = openvino.opset1.maximum(layer, layer)
    readers[0].replace_source_output(shield.output(0))


def _use_first_version(layer: Any) -> None:
    """OpenVINO replaces a later version of a softmax or a pooling with the first, and loses the mark."""
    make = {"Softmax": _first_softmax, "MaxPool": _first_pooling}.get(layer.get_type_name())
    if make and (first := make(layer, layer.get_attributes())) is not None:
        first.set_friendly_name(layer.get_friendly_name())
        layer.output(0).replace(first.output(0))


def _first_softmax(layer: Any, options: Mapping[str, Any]) -> Any:
    rank = layer.get_output_partial_shape(0).rank
    return (
        openvino.opset1.softmax(layer.input_value(0), options["axis"] % rank.get_length()) if rank.is_static else None
    )


def _first_pooling(layer: Any, options: Mapping[str, Any]) -> Any:
    """None if the layer needs what the first version lacks: indices, dilation, or torch's way of rounding sizes."""
    gives_indices = any(output.get_target_inputs() for output in layer.outputs()[1:])
    if gives_indices or set(options.get("dilations", ())) != {1} or options["rounding_type"] not in ("floor", "ceil"):
        return None
    names = "strides", "pads_begin", "pads_end", "kernel", "rounding_type", "auto_pad"
    return openvino.opset1.max_pool(layer.input_value(0), *map(options.get, names))
