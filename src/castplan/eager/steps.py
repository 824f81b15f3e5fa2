"""Runs the heavy ops of a Python model as a plan says.

Every tensor that the model's code sees stays FP32: a low op casts its operands, and its result back. So ops that
the plan never saw, such as those of a key-value cache, run as they do in the FP32 model.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from castplan.contracts.regions import is_inside_region
from castplan.contracts.terms import floats_in, map_floats
from castplan.eager.linear_kernels import run_packed, run_prepacked
from castplan.eager.weights import PlannedWeight, value_of
from castplan.planning.formats import FP32
from castplan.planning.plan import PACKED, PREPACKED, Decision, Plan
from castplan.planning.rules import Kind, rule_named_by
from castplan.torchlib._compat import body_of, plain_tensors
from castplan.torchlib.calls import ATTENTION_LAYER, op_name, plain_path, running_modules

_ATTENTION = "aten::scaled_dot_product_attention"
_MASK_POSITION = 3


@dataclass(frozen=True)
class Step:
    """How one module runs its ops of one name."""

    dtype: torch.dtype
    scales: tuple[float, float] = (1.0, 1.0)
    packed: bool = False
    prepacked: bool = False
    needs_low_weight: bool = False  # some of the ops are FP32, and only their weights tell them apart


Steps = Mapping[str, Step]


def heavy_decisions(model: nn.Module, plan: Plan) -> dict[nn.Module, list[Decision]]:
    modules = {plain_path(path): module for path, module in model.named_modules(remove_duplicate=False)}
    found = defaultdict(list)
    for decision in plan.ops:
        if decision.key.module in modules and rule_named_by(decision.key.name).kind is Kind.HEAVY:
            found[modules[decision.key.module]].append(decision)
    return dict(found)


def steps_for(decisions: Collection[Decision]) -> dict[str, Step]:
    """Ordinals are no guide here: a cache, a loop or a recomputation changes how often an op runs."""
    choices = defaultdict(set)
    for each in decisions:
        choices[each.key.name].add(Step(getattr(torch, each.dtype), each.scales, each.kernel == PACKED))
    steps = {}
    for name, wanted in choices.items():
        low = [step for step in wanted if step.dtype != getattr(torch, FP32)]
        if len(wanted) == 1 and wanted != {Step(torch.float32)}:
            steps[name] = wanted.pop()
        elif low and all(step.scales == (1, 1) for step in low):
            steps[name] = Step(low[0].dtype, needs_low_weight=True)
    prepacked = {each.key.name for each in decisions if each.kernel == PREPACKED and each.dtype != FP32}
    return {name: replace(step, prepacked=name in prepacked and step.scales == (1, 1)) for name, step in steps.items()}


class _Thread(threading.local):
    is_settled = False  # an inner plan is running this op


_thread = _Thread()


class PlanMode(TorchFunctionMode):
    """`steps` holds every module that the plan speaks for. `low_weights` are the ids of FP32 weights planned low."""

    def __init__(self, steps: Mapping[nn.Module, Steps], low_weights: Collection[int] = ()) -> None:
        super().__init__()
        self.steps, self.low_weights = steps, low_weights

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a compiled graph no longer knows which module is running
            return torch.compiler.disable(self._run)(function, args, kwargs or {})
        return self._run(function, args, kwargs or {})

    def _run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is ATTENTION_LAYER:
            with self:
                return body_of(function)(*args, **kwargs)
        name = _name_if_heavy(function)
        steps = self.steps.get(next(running_modules(), None)) if name else None  # type: ignore[arg-type]
        if steps is None or _thread.is_settled or is_inside_region():
            return function(*args, **kwargs)
        _thread.is_settled = True
        try:
            step = steps.get(name)
            if step and step.packed:
                result = run_packed(name, args, kwargs)
                return function(*args, **kwargs) if result is None else result
            if step and step.prepacked and (result := run_prepacked(step.dtype, name, args, kwargs)) is not None:
                return result
            if step and self._applies(step, args, kwargs):
                return _run_low(step, name, function, args, kwargs)
            return function(*args, **kwargs)
        finally:
            _thread.is_settled = False

    def _applies(self, step: Step, args: Any, kwargs: dict[str, Any]) -> bool:
        tensors = floats_in((args, kwargs))
        with plain_tensors():
            if "out" in kwargs or not all(x.dtype == torch.float32 or isinstance(x, PlannedWeight) for x in tensors):
                return False  # the author chose another precision
            return not step.needs_low_weight or any(x.dtype == step.dtype or id(x) in self.low_weights for x in tensors)


@lru_cache(maxsize=1024)
def _name_if_heavy(function: Callable[..., Any]) -> str:
    name = op_name(function).replace("__matmul__", "matmul")
    return name if rule_named_by(name).kind is Kind.HEAVY and not name.endswith("_") else ""


def _run_low(step: Step, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if step.scales != (1, 1):
        return _run_rescaled(step, name, function, args, kwargs)
    lower = partial(_lowered, step.dtype, 1.0)
    if name == _ATTENTION:
        saturate = partial(map_floats, partial(_saturated, step.dtype))
        args = [saturate(each) if position == _MASK_POSITION else each for position, each in enumerate(args)]
        kwargs = {key: saturate(each) if key == "attn_mask" else each for key, each in kwargs.items()}
    return map_floats(torch.Tensor.float, function(*map_floats(lower, args), **map_floats(lower, kwargs)))


def _run_rescaled(step: Step, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    product = math.prod(step.scales)
    if floats_in({key: value for key, value in kwargs.items() if key != "bias"}):
        return function(*args, **kwargs)  # factors given by keyword may come in any order
    scales = iter([product, *step.scales] if "add" in name else [*step.scales, product])
    args, kwargs = map_floats(lambda tensor: _lowered(step.dtype, next(scales), tensor), (args, kwargs))
    return function(*args, **kwargs).float() / product


def _lowered(dtype: torch.dtype, scale: float, tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, PlannedWeight):
        scale /= tensor.scale
        tensor = tensor.stored()
    return (tensor if scale == 1 else tensor.float() * scale).to(dtype)


def _saturated(dtype: torch.dtype, mask: torch.Tensor) -> torch.Tensor:
    """A huge negative stays finite and -inf stays -inf: they differ on a row that is masked throughout."""
    mask = value_of(mask)
    return mask.clamp_min(torch.finfo(dtype).min / 2).masked_fill(mask == -math.inf, -math.inf)
