"""`pin_nonfinite`: from a batch on which training fails to a plan with which it does not."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import takewhile
from numbers import Real
from typing import Any

import torch
from torch import nn

from castplan.base.errors import CastplanError
from castplan.base.files import PathLike
from castplan.core.pinning import Site, with_pins
from castplan.core.plan import Plan
from castplan.core.ranges import Reason
from castplan.eager.auditing import audit
from castplan.eager.findings import Audit, Finding, label
from castplan.eager.training.blocks import planned
from castplan.eager.training.following import followed
from castplan.eager.training.orders import low_sites, orders_for
from castplan.eager.training.step import Loss, check_loss, is_finite, modes_for_training, run_step
from castplan.inputs.samples import read_batches
from castplan.models.calls import plain_path, unwrapped
from castplan.ops.aten import kind_of
from castplan.process.state import forked, isolated

_RULE = "non-finite"
_MOST_ROUNDS = 16


@dataclass(frozen=True)
class Repair:
    plan: Plan  # The plan with the new pins.
    first: Finding | None  # The first op to make an inf or NaN. It is None if the step is finite.
    pinned: tuple[Site, ...] = ()
    is_finite: bool = True  # Whether the step is finite under the new plan.
    advice: str = ""

    def __str__(self) -> str:
        pins = ", ".join(f"{name} in {label(module)}" for module, name in self.pinned)
        return " ".join(filter(None, (str(self.first or ""), pins and f"Pinned to FP32: {pins}.", self.advice)))


def pin_nonfinite(model: nn.Module, plan: Plan | PathLike, batch: Any, *, loss: Loss, loss_scale: float = 1) -> Repair:
    """Run one training step, name the first op that makes an inf or NaN, and pin it. The model is not changed.

    Args:
        model: The model, with the weights on which the step failed.
        plan: The plan that it was trained with.
        batch: The batch on which it failed, in any form that `convert` takes.
        loss: A function from the model's outputs to a scalar.
        loss_scale: The scale of that step, which is `scaler.get_scale()`.
    """
    model = unwrapped(model) if isinstance(model, nn.Module) else model
    plan, _ = planned(model, plan, "castplan.pin_nonfinite")
    check_loss(loss)
    if not isinstance(loss_scale, Real) or not 0 < loss_scale < math.inf:
        raise CastplanError(f"loss_scale must be a finite number above 0, not {loss_scale!r}.")
    device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
    batches = read_batches(batch, device)
    if len(batches) > 1:
        raise CastplanError("pin_nonfinite takes one batch. Give its arguments as a tuple or a mapping, not a list.")

    def failure(plan: Plan, is_audited: bool = True) -> Audit | None:
        watcher = audit(model) if is_audited else nullcontext(Audit())
        with forked(device), watcher as seen:
            step = run_step(modes_for_training(model), batches[0], loss, followed(orders_for(model, plan)), loss_scale)
        return None if is_finite(*step) else seen

    with isolated():
        if (seen := failure(plan)) is None:
            return Repair(plan, None, advice="The loss and every gradient are finite on this batch, at this scale.")
        first, pins = seen.first_nonfinite, dict[Site, Reason]()
        if first is None or failure(with_pins(plan, dict.fromkeys(low_sites(plan), Reason(_RULE, ""))), False):
            advice = (
                "The step is not finite in FP32 either, so no pin helps. Check the batch, the weights and the scale."
            )
            return Repair(plan, first, is_finite=False, advice=advice)
        for _ in range(_MOST_ROUNDS):
            if seen is None or (found := seen.first_nonfinite) is None:
                break
            reason = Reason(_RULE, f"{found.op} made an inf or NaN in training, in the {found.phase} pass")
            pins |= dict.fromkeys(_culprits(with_pins(plan, pins), found, seen), reason)
            seen = failure(with_pins(plan, pins))
    advice = "" if seen is None else "The step is still not finite. Lower the loss scale, or call this again."
    return Repair(with_pins(plan, pins), first, tuple(pins), seen is None, advice)


def _culprits(plan: Plan, found: Finding, seen: Audit) -> list[Site]:
    """Every low value comes from a heavy op. If none in that module is low, it was the last one before it."""
    sites, module = low_sites(plan), plain_path(found.module)
    if own := [site for site in sites if site[0] == module]:
        kind = kind_of(found.op.removesuffix("_backward"))
        return [site for site in own if kind_of(site[1]) is kind] or own
    ran = {plain_path(path) for path in takewhile(lambda path: path != found.module, seen.modules)}
    return [site for site in sites if site[0] in ran][-1:] or sites[-1:]
