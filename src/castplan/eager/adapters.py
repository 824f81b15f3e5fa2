"""A plan for a base model, used on that model with peft's adapters around it. It never imports peft itself."""

import sys
from dataclasses import replace
from typing import Any

from torch import nn

from castplan.core.plan import Plan
from castplan.models.python_model import class_names, shapes_digest
from castplan.process._compat import MODULE_CHILDREN


def around_adapters(plan: Plan, model: nn.Module) -> Plan | None:
    """The plan in the adapted model's names, or None if it is not for its base. The adapters stay FP32."""
    if "peft" not in sys.modules:
        return None
    paths = _base_paths(model)
    parameters = {
        f"{path}.{name}".lstrip("."): (f"{adapted}.{name}".lstrip("."), weight)
        for path, adapted in paths.items()
        for name, weight in model.get_submodule(adapted).named_parameters(recurse=False, remove_duplicate=False)
    }
    if shapes_digest({name: weight for name, (_, weight) in parameters.items()}) != plan.fingerprints.model:
        return None

    names = {name: adapted for name, (adapted, _) in parameters.items()}
    renamed = plan.renamed(lambda path: paths.get(path, path), lambda name: names.get(name, name))
    adapted_weights = dict(model.named_parameters(remove_duplicate=False))
    fingerprints = replace(plan.fingerprints, model=shapes_digest(adapted_weights))
    return replace(renamed, fingerprints=fingerprints)


def classes_in_the_base(model: nn.Module) -> dict[str, tuple[str, ...]]:
    classes = class_names(model)
    return {path: classes[adapted] for path, adapted in _base_paths(model).items()}


def _base_paths(model: Any) -> dict[str, str]:
    base = model.get_base_model() if isinstance(model, sys.modules["peft"].PeftModel) else model
    return _paths_in_the_base(base, next(path for path, module in model.named_modules() if module is base))


def _paths_in_the_base(module: nn.Module, adapted: str, path: str = "") -> dict[str, str]:
    """For each module of the base model, its path there and its path now."""
    while inner := _wrapped_child(module):
        module, adapted = module.get_submodule(inner), f"{adapted}.{inner}".lstrip(".")
    paths = {path: adapted}
    for name, child in vars(module)[MODULE_CHILDREN].items():
        if child is not None:
            paths |= _paths_in_the_base(child, f"{adapted}.{name}".lstrip("."), f"{path}.{name}".lstrip("."))
    return paths


def _wrapped_child(module: nn.Module) -> str | None:
    """The name under which one of peft's layers keeps the module that it replaced."""
    if isinstance(module, sys.modules["peft.tuners.tuners_utils"].BaseTunerLayer):
        return "base_layer"
    return "original_module" if isinstance(module, sys.modules["peft.utils.other"].AuxiliaryTrainingWrapper) else None
