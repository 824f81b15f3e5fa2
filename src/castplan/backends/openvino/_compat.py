"""The private names of OpenVINO that castplan uses."""

import importlib
from typing import Any

from castplan.base.openvino_import import import_openvino

_UNFOLDED = ("decompression_0", "DisableConstantFolding_0")  # keys in a layer's rt_info


def keep_unfolded(cast: Any) -> None:
    """Keeps `simplify` from folding this cast into its weight."""
    for key in _UNFOLDED:
        cast.get_rt_info()[key] = ""


def simplify(model: Any) -> None:
    """Runs the passes of `openvino.convert_model`. That function also reports usage, if telemetry was imported."""
    import_openvino()
    importlib.import_module("openvino._offline_transformations").apply_moc_transformations(model, cf=False)


def drop_working_notes(layer: Any) -> None:
    """Removes what was put in a layer's rt_info for simplifying, or by it, and does not belong in the file."""
    notes = layer.get_rt_info()
    for key in (*_UNFOLDED, "can_be_folded", "fused_names_0"):
        if key in notes:
            del notes[key]
