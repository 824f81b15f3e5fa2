"""Mixed precision that leaves Python with the model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from castplan._released import keep_old_paths
from castplan.base.errors import CastplanError, ToleranceError
from castplan.base.telemetry import silence_onnx_runtime

if TYPE_CHECKING:
    from castplan.api.applying import apply
    from castplan.api.conversion import convert
    from castplan.api.result import Conversion
    from castplan.contracts.functions import contract
    from castplan.contracts.operators import op_contract
    from castplan.contracts.pins import keep_fp32
    from castplan.core.plan import Plan
    from castplan.cpp import get_cmake_dir, get_include
    from castplan.eager.auditing import audit
    from castplan.eager.training.blocks import attach, autocast
    from castplan.eager.training.nonfinite import pin_nonfinite
    from castplan.inputs.samples import Stream
    from castplan.report.report import Report

__all__ = [
    "CastplanError",
    "Conversion",
    "Plan",
    "Report",
    "Stream",
    "ToleranceError",
    "apply",
    "attach",
    "audit",
    "autocast",
    "contract",
    "convert",
    "get_cmake_dir",
    "get_include",
    "keep_fp32",
    "op_contract",
    "pin_nonfinite",
]

# Loaded on first use, so that the command line starts without importing torch.
_HOMES = {
    "Conversion": "castplan.api.result",
    "convert": "castplan.api.conversion",
    "Plan": "castplan.core.plan",
    "Report": "castplan.report.report",
    "Stream": "castplan.inputs.samples",
    "apply": "castplan.api.applying",
    "audit": "castplan.eager.auditing",
    "attach": "castplan.eager.training.blocks",
    "autocast": "castplan.eager.training.blocks",
    "pin_nonfinite": "castplan.eager.training.nonfinite",
    "contract": "castplan.contracts.functions",
    "get_cmake_dir": "castplan.cpp",
    "get_include": "castplan.cpp",
    "keep_fp32": "castplan.contracts.pins",
    "op_contract": "castplan.contracts.operators",
}

keep_old_paths()
silence_onnx_runtime()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'castplan' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
