"""Turns the arguments of `convert` into a policy."""

import glob
import os
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real

import torch
from torch import nn

from castplan.errors import CastplanError
from castplan.files import PathLike
from castplan.frontends.python_model import qualified_name
from castplan.metrics import Metric
from castplan.planning.plan import Plan
from castplan.planning.policy import CUSTOM_METRIC, METRICS, Policy

Selector = str | type[nn.Module] | nn.Module
Selectors = Selector | Iterable[Selector]


class _Default(float):
    """A default that can be told from the same number given on purpose."""


DEFAULT_TOLERANCE = _Default(1e-2)


def policy_from(
    model: object,
    dtype: torch.dtype | str,
    tolerance: float | None,
    metric: Metric,
    keep_fp32: Selectors,
    force_low: Selectors,
    target: str,
    io: str,
) -> Policy:
    if not callable(metric) and metric not in METRICS:
        raise CastplanError(f"metric must be one of {', '.join(map(repr, METRICS))} or a function, not {metric!r}.")
    return Policy(
        dtype=str(dtype).removeprefix("torch."),
        tolerance=float(tolerance) if isinstance(tolerance, Real) and not isinstance(tolerance, bool) else tolerance,
        metric=metric if isinstance(metric, str) else CUSTOM_METRIC,
        keep_fp32=as_text("keep_fp32", keep_fp32, model),
        force_low=as_text("force_low", force_low, model),
        target=target,
        io=io,
    )


def saved_plan(plan: Plan | PathLike, asked: Policy, tolerance: float | None) -> Plan:
    """The plan, with its own tolerance and metric unless the caller gave others."""
    if isinstance(plan, str | os.PathLike):
        plan = Plan.load(plan)
    if not isinstance(plan, Plan):
        raise CastplanError(f"plan must be a castplan.Plan or the path of one, not {type(plan).__name__}.")
    for option in ("dtype", "keep_fp32", "force_low", "target", "io"):
        wanted, planned = getattr(asked, option), getattr(plan.policy, option)
        if wanted not in (getattr(Policy(), option), planned):
            raise CastplanError(
                f"{option}={wanted!r} conflicts with the plan, which was made with {option}={planned!r}. "
                "A plan is applied as it is: leave out one or the other."
            )
    if plan.policy.metric == CUSTOM_METRIC and asked.metric == "auto":
        raise CastplanError("The plan was measured with a metric function, which it cannot store. Pass metric again.")
    policy = replace(
        plan.policy,
        tolerance=plan.policy.tolerance if tolerance is DEFAULT_TOLERANCE else asked.tolerance,
        metric=plan.policy.metric if asked.metric == "auto" else asked.metric,
    )
    return replace(plan, policy=policy)


def as_text(option: str, selectors: Selectors, model: object) -> tuple[str, ...]:
    is_single = isinstance(selectors, str | type | nn.Module) or not isinstance(selectors, Iterable)
    each: Iterable[object] = [selectors] if is_single else selectors  # type: ignore[assignment]
    texts = [text for selector in each for text in _spellings(option, selector, model)]
    return tuple(sorted(set(texts)))


def _spellings(option: str, selector: object, model: object) -> list[str]:
    modules = list(model.named_modules(remove_duplicate=False)) if isinstance(model, nn.Module) else []
    if isinstance(selector, str):
        # A module that is registered under several names may run under any of them.
        named = dict(modules).get(selector)
        return [
            selector,
            *(glob.escape(path) for path, module in modules if module is named and path != selector),
        ]
    if isinstance(selector, type) and issubclass(selector, nn.Module):
        return [qualified_name(selector)]
    if not isinstance(selector, nn.Module):
        raise CastplanError(
            f"{option}: {selector!r} is not a selector. Give a module path or glob, a module class or instance, "
            'or an op name such as "aten::softmax".'
        )
    paths = [glob.escape(path) for path, module in modules if module is selector]
    if not paths:
        raise CastplanError(
            f"{option}: this {type(selector).__name__} is not part of the model being converted. Give its path instead."
        )
    return paths
