"""Mixed precision that leaves Python with the model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from castplan.errors import CastplanError, ToleranceError

if TYPE_CHECKING:
    from castplan.conversion import Conversion, convert
    from castplan.planning.plan import Plan
    from castplan.report.data import Report

__all__ = ["CastplanError", "Conversion", "Plan", "Report", "ToleranceError", "convert"]

# Loaded on first use, so that the command line starts without importing torch.
_HOMES = {
    "Conversion": "castplan.conversion",
    "convert": "castplan.conversion",
    "Plan": "castplan.planning.plan",
    "Report": "castplan.report.data",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'castplan' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
