"""Runs the heavy ops of a served model as a plan says.

Every tensor that the model's code sees stays FP32: a low op casts its operands, and its result back. So ops that
the plan never saw, such as those of a key-value cache, run as they do in the FP32 model.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from castplan._pickles import stored_as
from castplan._released import upgraded_step, upgraded_steps
from castplan.contracts.regions import is_inside_region
from castplan.contracts.terms import floats_in, map_floats
from castplan.core.edits import Read, reads_for
from castplan.core.plan import Decision, Plan
from castplan.core.precisions import DEFAULT, FP32, SPELLINGS, Precision
from castplan.eager.fitting import decisions_by_module
from castplan.eager.weights import PlannedWeight, Use, read_operand
from castplan.kernels.registry import KERNELS
from castplan.models.calls import ATTENTION_LAYER, op_name, running_modules
from castplan.ops.aten import kind_of, real_name, role_of
from castplan.ops.casting import ATTENTION, attention_with_levelled_mask, run_now, scaled_back
from castplan.ops.layers import layer_of
from castplan.process._compat import body_of, plain_tensors
from castplan.process.recurrent import with_weights_in_one_block


@stored_as("served step")
@dataclass(frozen=True)
class Step:
    """How one module runs its ops of one name, or those of them that read one weight."""

    dtype: torch.dtype
    scales: tuple[float, float] = (1.0, 1.0)
    kernel: str = DEFAULT

    @property
    def precision(self) -> Precision:
        return SPELLINGS[self.kernel, str(self.dtype).removeprefix("torch.")]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgraded_step(state))


# A key is an op's name. Where the ops of a name differ, it is that name with the name of a weight that they read.
Steps = Mapping[str | tuple[str, str], Step]


def heavy_decisions(model: nn.Module, plan: Plan) -> dict[nn.Module, list[Decision]]:
    """Gives each module's heavy ops. Ops with integer weights are left out, since such a weight runs its own layer."""
    return decisions_by_module(model, (op for op in plan.ops if kind_of(op.key.name).is_heavy and not op.scheme))


def steps_for(decisions: Iterable[Decision]) -> Steps:
    """Ordinals are no guide here: a cache, a loop or a recomputation changes how often an op runs.

    So ops are told apart by their names, and then by their weights. Any that differ and cannot be told apart are FP32.
    """
    choices: dict[str | tuple[str, str], set[Step | None]] = defaultdict(set)
    for op in decisions:
        name, kernel = real_name(op.key.name), DEFAULT if op.rescaled else op.kernel
        step = Step(getattr(torch, op.precision.arithmetic), op.scales, kernel) if op.lowered else None
        choices[name].add(step)
        for weight in op.reads:
            choices[name, weight].add(step)
    agreed = {key: step for key, (step, *others) in choices.items() if step and not others}
    return {key: step for key, step in agreed.items() if isinstance(key, str) or key[0] not in agreed}


def step_of(steps: Steps, name: str, operands: Iterable[Any]) -> Step | None:
    if name in steps:
        return steps[name]
    for operand in operands:
        if isinstance(operand, PlannedWeight) and (name, operand.planned_as) in steps:
            return steps[name, operand.planned_as]
    return None


class _Thread(threading.local):
    is_settled = False  # Whether an inner plan is running this op.


_thread = _Thread()


@stored_as("served steps")
class PlanMode(TorchFunctionMode):
    """`steps` holds every module that the plan speaks for."""

    def __init__(self, steps: Mapping[nn.Module, Steps]) -> None:
        super().__init__()
        self.steps = steps

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, steps={module: upgraded_steps(steps) for module, steps in state["steps"].items()})

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # A compiled graph no longer knows which module is running.
            return torch.compiler.disable(self._run)(function, args, kwargs or {})
        return self._run(function, args, kwargs or {})

    def _run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is ATTENTION_LAYER:
            with self:
                return body_of(function)(*args, **kwargs)
        name = name_if_heavy(function)
        steps = self.steps.get(next(running_modules(), None)) if name else None  # type: ignore[arg-type]
        if steps is None or _thread.is_settled or is_inside_region():
            return function(*args, **kwargs)
        _thread.is_settled = True
        try:
            floats = floats_in((args, kwargs))
            step = step_of(steps, name, floats)
            layer = layer_of(name, args, kwargs) if step and step.kernel in KERNELS else None
            if step and layer and isinstance(layer.weight, PlannedWeight) and not layer.geometry:
                use = Use(step.kernel, step.dtype, is_table=False)
                result = layer.weight.multiplied(layer.activation, layer.bias, layer.is_transposed, use)
                if result is not None:
                    return result
            if step and step.dtype != torch.float32 and "out" not in kwargs and _are_as_planned(floats):
                return _run_low(step, name, function, args, kwargs)
            return function(*args, **kwargs)
        finally:
            _thread.is_settled = False


def _are_as_planned(operands: Iterable[torch.Tensor]) -> bool:
    """Whether all the operands are FP32 or planned weights. If not, the model's author chose another precision."""
    with plain_tensors():
        return all(operand.dtype == torch.float32 or isinstance(operand, PlannedWeight) for operand in operands)


@lru_cache(maxsize=1024)
def name_if_heavy(function: Callable[..., Any]) -> str:
    name = real_name(op_name(function).replace("__matmul__", "matmul"))
    return name if kind_of(name).is_heavy and not name.endswith("_") else ""


def reads_of(name: str, keys: Iterable[str | int], step: Step) -> list[Read]:
    """How a low op reads the floats at these positions or keywords. A mask stays FP32 until it is levelled."""
    reads = reads_for(tuple(role_of(name, key) for key in keys), step.precision, step.scales)
    return [Read(FP32) if read.saturates else read for read in reads]


def _run_low(step: Step, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    is_rescaled = step.scales != (1, 1)
    if is_rescaled and floats_in({key: value for key, value in kwargs.items() if key != "bias"}):
        return function(*args, **kwargs)  # Factors that are given by keyword may come in any order.
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    keys = [key for key, value in given.items() for _ in floats_in(value)]
    reads = iter(reads_of(name, keys, step))
    args, kwargs = map_floats(lambda tensor: read_operand(tensor, next(reads)), (args, kwargs))
    kernel = attention_with_levelled_mask if name == ATTENTION else with_weights_in_one_block(name, function)
    result = kernel(*args, **kwargs)
    return scaled_back(run_now, result, step.scales) if is_rescaled else map_floats(torch.Tensor.float, result)
