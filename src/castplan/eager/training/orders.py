"""What a plan tells each module of a Python model that is being trained."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from castplan.contracts.terms import LOW
from castplan.core.pinning import Site, site_of
from castplan.core.plan import Decision, Plan
from castplan.core.precisions import FP32
from castplan.core.rules import Tier
from castplan.eager.fitting import parameters_of
from castplan.eager.steps import steps_for
from castplan.models.calls import plain_path
from castplan.ops.aten import kind_of

_ONLY_CHEAPER = ("placement", "timing")  # Under these rules an op may be low, where its operands already are.


class Orders(NamedTuple):
    """It is a tuple of constants, which torch.compile lets a checkpointed function swap and restore."""

    heavy: tuple[tuple[str, torch.dtype], ...] = ()  # The low heavy ops, by name.
    mixed: tuple[str, ...] = ()  # Those of them that are low only where they read one of `low_weights`.
    low_weights: tuple[torch.Tensor, ...] = ()
    low: tuple[str, ...] = ()  # The light ops that the plan lowers.
    held: tuple[str, ...] = ()  # The light ops that must be FP32.
    widens_results: bool = False
    # The module's own weights that are FP32, each with the one low dtype that it may be given in, if any.
    masters: tuple[tuple[str, torch.dtype | None], ...] = ()

    def dtype_for(self, name: str, operands: Sequence[torch.Tensor]) -> torch.dtype | None:
        if name in self.mixed and not any(each is weight for each in operands for weight in self.low_weights):
            return None
        return dict(self.heavy).get(name)


def orders_for(model: nn.Module, plan: Plan) -> dict[nn.Module, Orders]:
    modules = {plain_path(path): module for path, module in model.named_modules(remove_duplicate=False)}
    decisions: dict[nn.Module, list[Decision]] = defaultdict(list)
    for decision in plan.ops:
        if decision.key.module in modules:
            decisions[modules[decision.key.module]].append(decision)
    low_weights = {weight for name, weight in parameters_of(model).items() if plan.weights.get(name, FP32) != FP32}
    widens_results = any(map(_needs_an_fp32_target, plan.ops))

    # Whatever casts a model's weights casts its inputs too, so no op may depend on FP32.
    may_be_low = not any(map(_is_held, plan.ops)) and not any(op.rescaled for op in plan.ops)
    harmless = {
        weight: getattr(torch, plan.weights[name])
        for name, weight in parameters_of(model).items()
        if may_be_low and weight in low_weights and name in plan.weights
    }

    def orders(module: nn.Module) -> Orders:
        light = [each for each in decisions[module] if not kind_of(each.key.name).is_heavy]
        steps = steps_for([each for each in decisions[module] if kind_of(each.key.name).is_heavy])
        # Gradients would need scales of their own, and kernels over low weights alone have none. Such ops stay FP32.
        steps = {name: step for name, step in steps.items() if step.dtype in LOW and step.scales == (1, 1)}
        mixed = tuple(name for name, step in steps.items() if step.needs_low_weight)
        return Orders(
            tuple(sorted((name, step.dtype) for name, step in steps.items())),
            mixed,
            tuple(weight for weight in module.parameters() if weight in low_weights) if mixed else (),
            tuple(sorted({each.key.name for each in light if each.lowered})),
            tuple(sorted({each.key.name for each in light if _is_held(each)})),
            widens_results,
            tuple(
                (name, harmless.get(weight))
                for name, weight in module.named_parameters(recurse=False)
                if weight.dtype == torch.float32
            ),
        )

    return {module: orders(module) for module in model.modules()}


def low_sites(plan: Plan) -> list[Site]:
    """The heavy ops that are low in training, in the order in which they run."""
    low = (op for op in plan.ops if op.dtype != FP32 and not op.rescaled and kind_of(op.key.name).is_heavy)
    return list(dict.fromkeys(map(site_of, low)))


def _is_held(decision: Decision) -> bool:
    return not decision.lowered and decision.rule not in _ONLY_CHEAPER


def _needs_an_fp32_target(decision: Decision) -> bool:
    """An op in place has the dtype of what it writes to, and a plan does not say which op made that."""
    is_in_place = decision.key.name.endswith("_") and kind_of(decision.key.name).tier is not Tier.FIXED
    return is_in_place and _is_held(decision) and decision.rule != "state"
