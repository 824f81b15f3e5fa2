"""Imports OpenVINO without its telemetry, which would send a usage event over the network."""

import importlib
import sys
from typing import Any

_TELEMETRY = "openvino_telemetry"


def import_openvino() -> Any:
    """OpenVINO binds a stub for good if its telemetry package cannot be imported at the moment of its own import."""
    modules: dict[str, Any] = sys.modules
    if "openvino" in modules:
        return importlib.import_module("openvino")
    before = {name: modules[name] for name in (_TELEMETRY,) if name in modules}
    modules[_TELEMETRY] = None
    try:
        return importlib.import_module("openvino")
    finally:
        del modules[_TELEMETRY]
        modules.update(before)
