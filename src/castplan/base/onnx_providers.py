"""ONNX Runtime's providers for a device. A file is verified with the same ones that its user is told to give."""

from typing import Any

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def providers_for(device: str) -> list[Any]:
    kind, _, index = device.partition(":")
    if kind != "cuda":
        return [CPU]
    # TF32 would round the operands of the matmuls that the plan keeps in FP32.
    return [(CUDA, {"device_id": int(index or 0), "use_tf32": 0}), CPU]
