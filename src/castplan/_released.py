"""Keeps the module paths of the first release alive, because pickles and `python -m` commands name them.

Each old module is an empty stand-in that looks its names up where they are now.
"""

import sys
from importlib import import_module
from importlib.abc import InspectLoader, MetaPathFinder
from importlib.machinery import ModuleSpec
from typing import Any

_MOVED = {
    "conversion": "api.conversion",
    "eager.pins": "contracts.pins",
    "errors": "base.errors",
    "exporters": "formats",
    "exporters.tvm": "formats.tvm",
    "exporters.tvm.fetch_runtime": "formats.tvm.fetch_runtime",
    "frontends.exported.module": "fx.module",
    "frontends.exported.packed": "_released",
    "frontends.exported.prepacked": "_released",
    "frontends.exported.weights": "torchlib.weights",
    "frontends.interface": "torchlib.interface",
    "frontends.sizes": "torchlib.sizes",
}
_STAND_IN = """
import importlib, runpy
if __name__ == "__main__":
    runpy.run_module("{0}", run_name="__main__")
def __getattr__(name):
    return getattr(importlib.import_module("{0}"), name)
"""


class _OldPaths(MetaPathFinder, InspectLoader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        old = name.removeprefix("castplan.")
        if old == name or old not in _MOVED:
            return None
        return ModuleSpec(name, self, is_package=any(other.startswith(f"{old}.") for other in _MOVED))

    def get_source(self, name: str) -> str:
        return _STAND_IN.format(f"castplan.{_MOVED[name.removeprefix('castplan.')]}")


def PackedWeight(matrix: Any, bias: Any = None) -> Any:
    return import_module("castplan.kernels.registry").PreparedWeight("packed-float16", matrix, bias, ())


def PrepackedWeight(weight: Any, geometry: Any = ()) -> Any:
    return import_module("castplan.kernels.registry").PreparedWeight("prepacked", weight, None, geometry)


def upgraded_step(state: dict[str, Any]) -> dict[str, Any]:
    """A served model's steps once had a flag for each kernel."""
    flags = {"packed": "packed-float16", "prepacked": "prepacked"}
    kernel = next((name for flag, name in flags.items() if state.get(flag)), "default")
    return {"kernel": kernel} | {name: value for name, value in state.items() if name not in flags}


def keep_old_paths() -> None:
    sys.meta_path.append(_OldPaths())
