"""`apply`: a plan on the original Python class, with low weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from torch import nn

from castplan.base.errors import CastplanError, summary
from castplan.base.files import PathLike
from castplan.contracts.terms import LOW, map_floats
from castplan.eager.checkpoints import Checkpoint
from castplan.eager.fitting import fitted, parameters_of
from castplan.eager.pretrained import guard_save_pretrained
from castplan.eager.steps import PlanMode, Steps, heavy_decisions, steps_for
from castplan.eager.storing import REPLAN, Places, Slot, guard_weights, slots_for
from castplan.eager.traced_steps import TracedMode, tracing
from castplan.eager.weights import PlannedWeight, planned_linear, thread
from castplan.kernels.registry import KERNELS
from castplan.planning.edits import keeps_own_weights
from castplan.planning.plan import Plan
from castplan.planning.rules import Kind
from castplan.torchlib._compat import autocast_disabled, autocast_is_on, has_function_mode, own_parameters, pytree
from castplan.torchlib.aten import kind_of
from castplan.torchlib.calls import run_as
from castplan.torchlib.devices import refuse_casts
from castplan.torchlib.overrides import Override
from castplan.torchlib.python_model import copy_of, parameters_digest

Model = TypeVar("Model", bound=nn.Module)


def apply(model: Model, plan: Plan | PathLike, *, inplace: bool = False, weights: PathLike | None = None) -> Model:
    """The model, of the same class, with low weights and its heavy ops run as the plan says. It is for inference.

    Args:
        model: The FP32 model that the plan was made for. It may be on the meta device, to be loaded afterwards.
        plan: A `Plan` or its path.
        inplace: Change and return `model` itself, instead of a copy.
        weights: A safetensors file, or a folder of them, to read the weights from, one at a time. They may be
            FP32, or saved from a served model.
    """
    plan = fitted(plan, model, "castplan.apply")
    slots = slots_for(model, plan, heavy_decisions(model, plan))
    _check(model, plan, slots, has_checkpoint=weights is not None)
    with torch.inference_mode(False), torch.no_grad():
        # Whatever can fail comes before the first change to the model.
        new = _from_model(model, slots, inplace) if weights is None else _from_checkpoint(model, slots, weights)
        served = model if inplace else _copy_with(model, new)
        for name, tensor in new.items():
            path, _, attribute = name.rpartition(".")
            setattr(served.get_submodule(path), attribute, tensor)

    decisions = heavy_decisions(served, plan)
    for module in served.modules():
        own = decisions.get(module, [])
        runs_itself = any(isinstance(each, PlannedWeight) and each.use for each in module.parameters(recurse=False))
        steps = {} if runs_itself else steps_for(own)
        kind = _ServedLinear if runs_itself and type(module).forward is nn.Linear.forward else _Served
        kind(module, steps, plan.policy.goal.is_timed and all(kind_of(name) is Kind.ATTENTION for name in steps))
    guard_weights([Places(served, slot) for slot in slots])
    _NoCasts(served)
    guard_save_pretrained(served)
    return served


def _check(model: nn.Module, plan: Plan, slots: list[Slot], has_checkpoint: bool) -> None:
    for path, module in model.named_modules():
        if _Served.is_on(module):
            raise CastplanError("The model already follows a plan. Apply the new one to the FP32 model.")
        if isinstance(module, torch.jit.ScriptModule):
            raise CastplanError(f"{path} is TorchScript, which apply cannot change. Use castplan.convert's module.")
    needed = {(KERNELS[op.kernel], op.precision) for op in plan.ops if keeps_own_weights(op)}

    @cache
    def was_planned_low() -> bool:
        """Whether the plan was made from these very weights, so that their rounding is a part of its reference."""
        return parameters_digest(parameters_of(model), as_fp32=True) == plan.fingerprints.weights

    for slot in slots:
        weight = model.get_parameter(slot.names[0])
        for kernel, precision in needed if slot.is_packed and not weight.is_meta else ():
            if not kernel.supports((), precision, weight.device):
                raise CastplanError(
                    f"The plan packs weights for {kernel.needs}, and the model is on {weight.device}. {REPLAN}"
                )
        is_rounded = weight.dtype in LOW and weight.dtype != slot.dtype and not (weight.is_meta or has_checkpoint)
        if is_rounded and not was_planned_low():
            raise CastplanError(
                f"{slot.names[0]} is already {weight.dtype}, but the plan needs it in {slot.dtype}. Load the model "
                "in FP32, or pass its checkpoint as weights=."
            )


def _from_model(model: nn.Module, slots: list[Slot], inplace: bool) -> dict[str, torch.Tensor]:
    new: dict[str, torch.Tensor] = {}
    for slot in slots:
        weight = model.get_parameter(slot.names[0])
        new |= dict.fromkeys(
            slot.names, slot.converted(weight if inplace or weight.dtype != slot.dtype else weight.clone())
        )
    return new


def _from_checkpoint(model: nn.Module, slots: list[Slot], path: PathLike) -> dict[str, torch.Tensor]:
    checkpoint, saved = Checkpoint(path), model.state_dict(keep_vars=True)

    def read(names: list[str], old: torch.Tensor) -> torch.Tensor:
        return checkpoint.read(names, old.shape).to("cpu" if old.is_meta else old.device)

    new: dict[str, torch.Tensor] = {}
    for slot in slots:
        new |= dict.fromkeys(slot.names, slot.converted(read(slot.names, model.get_parameter(slot.names[0]))))
    others = defaultdict(list)
    for name, tensor in _tensors_of(model).items():
        if name in saved and name not in new:
            others[tensor].append(name)
        elif tensor.is_meta and name not in saved:
            raise CastplanError(
                f"The buffer {name} is on the meta device, and no checkpoint holds it. Build the model on a real "
                "device; in float16, if FP32 would not fit, since the weights are replaced."
            )
    for old, names in others.items():
        value = read(names, old).to(torch.float32 if old.dtype in LOW else old.dtype)
        new |= dict.fromkeys(
            names, nn.Parameter(value, requires_grad=False) if isinstance(old, nn.Parameter) else value
        )
    return new


def _tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_parameters(remove_duplicate=False)), **dict(model.named_buffers(remove_duplicate=False))}


def _copy_with(model: Model, new: dict[str, torch.Tensor]) -> Model:
    """A copy of the model that has the `new` tensors in place of its own, which are not copied."""
    try:
        return copy_of(model, {old: new[name] for name, old in _tensors_of(model).items() if name in new})
    except (RuntimeError, TypeError) as error:
        raise CastplanError(f"The model cannot be copied ({summary(error)}). Pass inplace=True.") from error


class _Served(Override):
    """Any module may be the first to be called: `generate()` calls the encoder on its own."""

    reads_a_cache = False  # Whether its low ops have no weights, and were chosen for their speed on many rows.

    def __init__(self, module: nn.Module, steps: Steps, reads_a_cache: bool = False) -> None:
        super().__init__(module)
        self.mode, self.reads_a_cache = PlanMode({module: steps}) if steps else None, reads_a_cache

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._traced(args, kwargs)
        if not thread.is_serving:
            return self._enter(args, kwargs)
        if self.mode is None or (self.reads_a_cache and _is_one_token(args, kwargs)):
            if self.previous is None:
                return type(self.module).forward(self.module, *args, **kwargs)
            return self.previous(*args, **kwargs)
        with self.mode:
            return run_as(self.module, self.__wrapped__, args, kwargs)

    def _traced(self, args: Any, kwargs: dict[str, Any]) -> Any:
        outer, has_steps = (
            tracing.steps,
            self.mode is not None and not (self.reads_a_cache and _is_one_token(args, kwargs)),
        )
        tracing.steps = self.mode.steps[self.module] if self.mode and has_steps else {}
        if outer is None:
            args, kwargs = pytree.tree_map_only(torch.Tensor, _widened, (args, kwargs))
        try:
            with (
                TracedMode() if has_steps else nullcontext(),
                _autocast_off() if outer is None and autocast_is_on() else nullcontext(),
            ):
                return self.__wrapped__(*args, **kwargs)
        finally:
            tracing.steps = outer

    def _enter(self, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_floats(_widened, (args, kwargs))
        thread.is_serving = True
        try:
            with autocast_disabled():  # Autocast would lower the ops that the plan keeps in FP32.
                return self(*args, **kwargs)
        finally:
            thread.is_serving = False


class _ServedLinear(_Served):
    """Goes straight to the kernel. A decoding step has hundreds of small layers, so each hop in Python counts."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_plain_call = len(args) == 1 and not kwargs and self.previous is None
        if not torch.compiler.is_dynamo_compiling() and thread.is_serving and is_plain_call and not has_function_mode():
            own = own_parameters(self.module)
            result = planned_linear(args[0], own.get("weight"), own.get("bias"), False) if "bias" in own else None
            if result is not None:
                return result
        return super().__call__(*args, **kwargs)


@contextmanager
def _autocast_off() -> Iterator[None]:
    """In a form that torch.compile can trace."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in LOW else tensor


def _is_one_token(args: Any, kwargs: dict[str, Any]) -> bool:
    """To attend from one token, casting the whole cache would cost more than low arithmetic saves."""
    first = args[0] if args else next(iter(kwargs.values()), None)
    return isinstance(first, torch.Tensor) and first.dim() == 3 and first.shape[1] == 1


class _NoCasts(Override):
    """Refuses before the first child is reached."""

    method = "_apply"

    def __call__(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        refuse_casts(convert, next((weight.device for weight in self.module.parameters()), torch.device("cpu")))
        return self.__wrapped__(convert, recurse)
