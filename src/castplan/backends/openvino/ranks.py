"""Hides from a layer's readers that it works at a higher rank."""

from typing import Any

from castplan.base.openvino_import import import_openvino

ops = import_openvino().opset13


def drop_first_axis(layer: Any) -> None:
    """For a layer whose new inputs give its result a leading axis of 1. Its readers get the shape that they had."""
    readers = layer.output(0).get_target_inputs()
    layer.validate_and_infer_types()
    same = ops.squeeze(layer, 0).output(0)
    for reader in readers:
        reader.replace_source_output(same)
