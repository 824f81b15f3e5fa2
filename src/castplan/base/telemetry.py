"""Keeps ONNX Runtime from queueing usage events, which it does by default, with paths and file names."""

import os
import sys


def silence_onnx_runtime() -> None:
    """ONNX Runtime reads the variable once, as it starts, and many libraries may be the first to import it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = os.environ.get("ORT_DISABLE_TELEMETRY") or "1"
    if started := sys.modules.get("onnxruntime"):
        started.disable_telemetry_events()
