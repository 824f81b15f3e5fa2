"""Keeps the module paths that pickles of the first release name.

Each old module is an empty stand-in that looks its names up where they are now.
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    "castplan.eager.pins": "castplan.contracts.pins",
    "castplan.frontends.exported.module": "castplan.fx.module",
    "castplan.frontends.exported.packed": __name__,
    "castplan.frontends.exported.prepacked": __name__,
    "castplan.frontends.exported.weights": "castplan.torchlib.weights",
    "castplan.frontends.interface": "castplan.torchlib.interface",
    "castplan.frontends.sizes": "castplan.torchlib.sizes",
}


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        home = import_module(_MOVED[module.__name__])
        vars(module)["__getattr__"] = lambda name: getattr(home, name)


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
