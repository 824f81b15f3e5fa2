"""Turns the arguments of `convert` into a policy."""

import math
import os
from dataclasses import replace
from numbers import Real

import torch

from castplan.base.errors import CastplanError
from castplan.base.files import PathLike
from castplan.core.arm_cpus import HOST
from castplan.core.plan import Plan
from castplan.core.policy import CUSTOM_METRIC, METRICS, Policy
from castplan.core.targets import TARGETS
from castplan.eager.training.blocks import check_master_weights
from castplan.eager.training.step import check_loss
from castplan.metrics.outputs import Metric
from castplan.models.selectors import Selectors, as_text
from castplan.programs.onnx_source import FORMATS as ONNX_FORMATS


class _Default(float):
    """A default that can be told from the same number given on purpose."""


DEFAULT_TOLERANCE = _Default(1e-2)
DEFAULT_GRADIENT_TOLERANCE = _Default(5e-2)


def policy_from(
    model: object,
    dtype: torch.dtype | str,
    tolerance: float | None,
    metric: Metric,
    keep_fp32: Selectors,
    force_low: Selectors,
    target: str,
    io: str,
    cpu: str | None,
) -> Policy:
    if not callable(metric) and metric not in METRICS:
        raise CastplanError(f"metric must be one of {', '.join(map(repr, METRICS))} or a function, not {metric!r}.")
    return Policy(
        dtype=str(dtype).removeprefix("torch."),
        tolerance=tolerance_in(tolerance),
        metric=metric if isinstance(metric, str) else CUSTOM_METRIC,
        keep_fp32=as_text("keep_fp32", keep_fp32, model),
        force_low=as_text("force_low", force_low, model),
        target=target,
        io=io,
        cpu=None if cpu == HOST else cpu,
    )


def tolerance_in(given: float | None) -> float | None:
    """Any kind of number as a plain one. `Policy` refuses what is left."""
    return float(given) if isinstance(given, Real) and not isinstance(given, bool) else given


def saved_plan(plan: Plan | PathLike, asked: Policy, tolerance: float | None) -> Plan:
    """The plan, with its own tolerance and metric unless the caller gave others."""
    if isinstance(plan, str | os.PathLike):
        plan = Plan.load(plan)
    if not isinstance(plan, Plan):
        raise CastplanError(f"plan must be a castplan.Plan or the path of one, not {type(plan).__name__}.")
    plan.check_fits(asked)
    if plan.policy.metric == CUSTOM_METRIC and asked.metric == "auto":
        raise CastplanError("The plan was measured with a metric function, which it cannot store. Pass metric again.")
    policy = replace(
        plan.policy,
        tolerance=plan.policy.tolerance if tolerance is DEFAULT_TOLERANCE else asked.tolerance,
        metric=plan.policy.metric if asked.metric == "auto" else asked.metric,
    )
    return replace(plan, policy=policy)


def is_for_generation(task: str | None, plan: Plan | None, **others: object) -> bool:
    """A saved plan knows its own task. `others` are the options that generation has no use for."""
    if task not in (None, "generate"):
        raise CastplanError(f'task must be "generate", or left out for a model that is simply called, not {task!r}.')
    if task and plan and plan.cache is None:
        raise CastplanError('The plan was not made with task="generate". Leave out one or the other.')
    generates = bool(task or (plan and plan.cache))
    for name, value in others.items():
        if generates and value not in (None, {}):
            raise CastplanError(f'task="generate" sets its own {name}. Leave {name} out.')
    return generates


def check_training(model: object, policy: Policy, loss: object, tolerance: object, **others: object) -> None:
    """`others` are the options that do not go with a loss."""
    if loss is None:
        if tolerance is not DEFAULT_GRADIENT_TOLERANCE:
            raise CastplanError("gradient_tolerance needs a loss. Pass loss=, or leave it out.")
        return
    check_loss(loss)
    is_fit = isinstance(tolerance, Real) and not isinstance(tolerance, bool) and 0 <= float(tolerance) < math.inf
    if tolerance is not None and not is_fit:
        raise CastplanError(f"gradient_tolerance must be a finite number, 0 or more, or None, not {tolerance!r}.")
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise CastplanError(f"loss= needs the Python nn.Module that is to be trained, not {type(model).__name__}.")
    if policy.integers:
        raise CastplanError(f"Training has float schemes alone, so it cannot use {policy.integers}. Leave dtype out.")
    if policy.target != "generic":
        raise CastplanError(f'target="{policy.target}" is for serving. Leave it out to make a plan for training.')
    for name, value in others.items():
        if value is not None and value != {}:
            raise CastplanError(f"With loss=, the model's forward is judged on plain batches. Leave {name} out.")
    check_master_weights(list(model.parameters()), "convert(loss=...)")


def check_onnx_target(policy: Policy) -> None:
    if policy.cpu:
        raise CastplanError("Planning for a named cpu needs a torch model. For an ONNX file, convert on that machine.")
    choices = [name for name, target in TARGETS.items() if name == "generic" or target.format in ONNX_FORMATS]
    if policy.target not in choices:
        raise CastplanError(
            f'target="{policy.target}" needs a torch model. For an ONNX file, use {", ".join(choices)}.'
        )
