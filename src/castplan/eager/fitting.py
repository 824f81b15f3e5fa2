"""Checks that a plan and a Python model belong together."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import nn

from castplan.base.errors import CastplanError
from castplan.base.files import PathLike
from castplan.core.graph import Graph
from castplan.core.plan import Decision, Plan
from castplan.core.selectors import contradiction, module_paths, names_op
from castplan.eager.adapters import around_adapters, classes_in_the_base
from castplan.eager.older_plans import with_reads
from castplan.models.calls import plain_path
from castplan.models.python_model import class_names, shapes_digest


def fitted(plan: Plan | PathLike, model: nn.Module, caller: str) -> Plan:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise CastplanError(
            f"{caller} takes the Python nn.Module that the plan was made for, not {type(model).__name__}. "
            "For TorchScript and exported programs, use castplan.convert(model, samples, plan=plan)."
        )
    if isinstance(plan, str | os.PathLike):
        plan = Plan.load(plan)
    if not isinstance(plan, Plan):
        raise CastplanError(
            f"plan must be a castplan.Plan, such as result.plan, or its path, not {type(plan).__name__}."
        )
    again = "Pass the model that was converted, or make a plan for this one with castplan.convert."
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise CastplanError("The model has lazy weights, whose shapes are unknown. Run it once first.")
    if plan.fingerprints.model == shapes_digest(parameters_of(model)):
        _check_policy(plan, {plain_path(path): names for path, names in class_names(model).items()})
        return with_reads(plan, model, parameters_of(model))
    if plan.fingerprints.model == shapes_digest(dict(model.named_parameters(remove_duplicate=False))):
        return fitted(_without_wrappers(plan, model), model, caller)
    if adapted := around_adapters(plan, model):
        _check_policy(plan, classes_in_the_base(model))
        return with_reads(adapted, model, parameters_of(model))
    raise CastplanError(f"The plan was made for another model: its weights' names or shapes differ. {again}")


def _without_wrappers(plan: Plan, model: nn.Module) -> Plan:
    """The plan was made for a model whose layers were already wrapped for checkpointing or compiling."""
    return replace(
        plan.renamed(plain_path, plain_path),
        policy=replace(plan.policy, keep_fp32=tuple(map(plain_path, plan.policy.keep_fp32))),
        fingerprints=replace(plan.fingerprints, model=shapes_digest(parameters_of(model))),
    )


def _check_policy(plan: Plan, classes: Mapping[str, tuple[str, ...]]) -> None:
    """A plan's ops say what runs, so a selector that was added to its policy by hand must agree with them."""
    outline = Graph((), (), (), classes)
    for selector in plan.policy.keep_fp32:
        paths = set() if "::" in selector else module_paths(outline, "The plan's keep_fp32", selector)
        prefixes = tuple(f"{path}.".lstrip(".") for path in paths)
        for op in plan.ops:
            is_kept = names_op(selector, op.key.name) if "::" in selector else f"{op.key.module}.".startswith(prefixes)
            if is_kept and op.lowered:
                raise contradiction(selector, op.key)


def decisions_by_module(model: nn.Module, ops: Iterable[Decision]) -> dict[nn.Module, list[Decision]]:
    """A module that has no decisions gives an empty list."""
    modules = {plain_path(path): module for path, module in model.named_modules(remove_duplicate=False)}
    found = defaultdict(list)
    for op in ops:
        if op.key.module in modules:
            found[modules[op.key.module]].append(op)
    return found


def tied_names(weights: Iterable[tuple[str, torch.Tensor]]) -> list[list[str]]:
    """All the names of each distinct weight."""
    names = defaultdict(list)
    for name, weight in weights:
        names[weight].append(name)
    return list(names.values())


def parameters_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """Gives the parameters by name. A tied one is listed under each of its names."""
    return {plain_path(name): weight for name, weight in model.named_parameters(remove_duplicate=False)}
