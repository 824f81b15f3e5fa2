"""What a plan tells each module of a Python model that is being trained."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from castplan.contracts.terms import LOW
from castplan.core.pinning import Site, site_of
from castplan.core.plan import Decision, Plan
from castplan.core.precisions import FP32
from castplan.core.rules import Tier
from castplan.eager.fitting import decisions_by_module, parameters_of
from castplan.eager.steps import steps_for
from castplan.ops.aten import kind_of

_ONLY_CHEAPER = ("placement", "timing")  # Under these rules an op may be low, where its operands already are.


class Orders(NamedTuple):
    """How one module runs its ops. As a tuple of constants, it can be swapped inside a compiled checkpoint."""

    heavy: tuple[tuple[str, torch.dtype], ...] = ()  # The low heavy ops, by name.
    mixed: tuple[str, ...] = ()  # The heavy ops that are low only where they read one of `low_weights`.
    low_weights: tuple[torch.Tensor, ...] = ()
    low: tuple[str, ...] = ()  # The light ops that the plan lowers.
    held: tuple[str, ...] = ()  # The light ops that must be FP32.
    widens_results: bool = False
    # The module's own weights that are FP32, each with the one low dtype that it may be given in, if any.
    masters: tuple[tuple[str, torch.dtype | None], ...] = ()

    def dtype_for(self, name: str, operands: Sequence[torch.Tensor]) -> torch.dtype | None:
        if name in self.mixed and not any(operand is weight for operand in operands for weight in self.low_weights):
            return None
        return dict(self.heavy).get(name)


def orders_for(model: nn.Module, plan: Plan) -> dict[nn.Module, Orders]:
    decisions, parameters = decisions_by_module(model, plan.ops), parameters_of(model)
    low_weights = {name: dtype for name, dtype in plan.weights.items() if name in parameters and dtype != FP32}
    widens_results = any(map(_needs_an_fp32_target, plan.ops))

    # Whatever casts a model's weights casts its inputs too, so no op may depend on FP32.
    may_be_low = not any(map(_is_held, plan.ops)) and not any(op.rescaled for op in plan.ops)
    harmless = {parameters[name]: getattr(torch, dtype) for name, dtype in low_weights.items() if may_be_low}

    def orders(module: nn.Module) -> Orders:
        light = [op for op in decisions[module] if not kind_of(op.key.name).is_heavy]
        steps = steps_for(op for op in decisions[module] if kind_of(op.key.name).is_heavy)
        # Gradients would need scales of their own, and kernels over low weights alone have none. Such ops stay FP32.
        dtypes = {key: step.dtype for key, step in steps.items() if step.dtype in LOW and step.scales == (1, 1)}
        by_weight = [key for key in dtypes if isinstance(key, tuple) and key[1] in low_weights]
        heavy = {key: dtype for key, dtype in dtypes.items() if isinstance(key, str)}
        heavy |= {name: dtypes[name, weight] for name, weight in by_weight}
        return Orders(
            tuple(sorted(heavy.items())),
            tuple(sorted({name for name, _ in by_weight})),
            tuple(parameters[weight] for _, weight in by_weight),
            tuple(sorted({op.key.name for op in light if op.lowered})),
            tuple(sorted({op.key.name for op in light if _is_held(op)})),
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
