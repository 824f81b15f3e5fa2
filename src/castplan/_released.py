"""Keeps the module paths that pickles of earlier releases name.

Each old module is an empty stand-in that looks its names up where they are now.
"""

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# A module that has no row of its own has moved with its package.
_MOVED = {
    "eager.pins": "contracts.pins",
    "frontends": "capture",
    "frontends.exported.module": "fx.module",
    "frontends.exported.packed": "_released",
    "frontends.exported.prepacked": "_released",
    "frontends.exported.weights": "weights.store",
    "frontends.interface": "inputs.interface",
    "frontends.sizes": "inputs.sizes",
    "planning": "core",
    "torchlib": "inputs",
    "torchlib.overrides": "models.overrides",
    "torchlib.weights": "weights.store",
}


def _home_of(module: str) -> str | None:
    known = [old for old in _MOVED if f"{module}.".startswith(f"castplan.{old}.")]
    return module.replace(old := max(known, key=len), _MOVED[old], 1) if known else None


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _home_of(name) else None

    def exec_module(self, module: ModuleType) -> None:
        home = import_module(str(_home_of(module.__name__)))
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


def upgraded_steps(steps: Mapping[Any, Any]) -> dict[Any, Any]:
    """Where a module's ops of one name differed, a step once applied to whichever weight was stored in its dtype."""
    mixed = {key for key, step in steps.items() if isinstance(key, str) and vars(step).get("needs_low_weight")}
    return {(key, str(step.dtype)) if key in mixed else key: step for key, step in steps.items()}


def keep_old_paths() -> None:
    sys.meta_path.append(_OldPaths())
