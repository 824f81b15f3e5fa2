"""Names the processor that a time was measured on."""

import os
import platform
import re
from pathlib import Path

import torch

# The features that decide which kernels are fast, as Linux names them and as people do.
_FEATURES = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "avx_vnni": "VNNI",
    "avx512_vnni": "VNNI",
    "avx512_bf16": "bfloat16",
    "amx_tile": "AMX",
    "asimdhp": "float16",
    "asimddp": "dot products",
    "bf16": "bfloat16",
}


def processor_of(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    first, cores = first_core_described(), usable_cores()
    name = re.search(r"^model name\s*: (.+)", first, re.MULTILINE)
    features = dict.fromkeys(label for flag, label in _FEATURES.items() if flag in first.split())
    counted = "1 core" if cores == 1 else f"{cores} cores"
    having = f" with {', '.join(features)}" if features else ""
    return f"{name[1] if name else platform.processor() or platform.machine()}{having}, on {counted}"


def usable_cores() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def first_core_described() -> str:
    """What Linux says of the first core. Elsewhere it is empty."""
    described = Path("/proc/cpuinfo")
    return described.read_text().partition("\n\n")[0] if described.exists() else ""
