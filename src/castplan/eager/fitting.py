"""Checks that a plan and a Python model belong together."""

import os

import torch
from torch import nn

from castplan.base.errors import CastplanError
from castplan.base.files import PathLike
from castplan.planning.plan import Plan
from castplan.torchlib.calls import plain_path
from castplan.torchlib.python_model import shapes_digest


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
    if plan.fingerprints.model != shapes_digest(parameters_of(model)):
        raise CastplanError(f"The plan was made for another model: its weights' names or shapes differ. {again}")
    return plan


def parameters_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """By every name."""
    return {plain_path(name): weight for name, weight in model.named_parameters(remove_duplicate=False)}
