"""A plan on the original Python class, with low weights."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

from castplan._pickles import stored_as
from castplan.base.errors import CastplanError, summary
from castplan.base.files import PathLike
from castplan.contracts.regions import plans_suspended
from castplan.contracts.terms import LOW, map_floats, widened
from castplan.core.edits import keeps_own_weights
from castplan.core.plan import Plan
from castplan.core.rules import Kind
from castplan.eager._compat import untraced
from castplan.eager.checkpoints import Checkpoint
from castplan.eager.first_calls import Standard, check_before_graph
from castplan.eager.fitting import fitted, parameters_of
from castplan.eager.integer_storing import guard_integers, integer_names, integer_weights
from castplan.eager.pretrained import guard_save_pretrained
from castplan.eager.standing import Standing
from castplan.eager.steps import PlanMode, Steps, heavy_decisions, steps_for
from castplan.eager.storing import REPLAN, Places, Slot, guard_weights, slots_for
from castplan.eager.traced_steps import TracedMode, tracing
from castplan.eager.weights import PlannedWeight, flatten_recurrent_layers, planned_linear, thread
from castplan.kernels.registry import KERNELS
from castplan.models.calls import run_as
from castplan.models.overrides import Override
from castplan.models.python_model import copy_of, parameters_digest
from castplan.ops.aten import kind_of
from castplan.process._compat import autocast_disabled, autocast_is_on, has_function_mode, own_parameters, pytree
from castplan.process.devices import refuse_casts
from castplan.process.tf32 import fp32_while_serving
from castplan.process.tracing import keep_this_graph_in_fp32, traceable_autocast_off
from castplan.weights.encoder import Encoded

Model = TypeVar("Model", bound=nn.Module)


def serve(
    model: Model,
    plan: Plan | PathLike,
    inplace: bool = False,
    weights: PathLike | None = None,
    encoded: Mapping[str, Encoded] | None = None,
) -> Model:
    """What `castplan.apply` does. `encoded` has the plan's integer weights, unless the checkpoint does."""
    plan = fitted(plan, model, "castplan.apply")
    slots = slots_for(model, plan, heavy_decisions(model, plan))
    checkpoint = None if weights is None else Checkpoint(weights)
    is_measured = _digest_of(model, checkpoint) == plan.fingerprints.weights
    _check(model, plan, slots, may_be_rounded=is_measured or checkpoint is not None)
    with torch.inference_mode(False), torch.no_grad():
        # Whatever can fail comes before the first change to the model.
        names_of_integers = integer_names(model, plan)
        new = integer_weights(model, plan, encoded or {}, checkpoint)
        if checkpoint is None:
            new |= _from_model(model, slots, inplace, is_measured)
        else:
            new |= _from_checkpoint(model, slots, checkpoint, is_measured, new.keys())
        served = model if inplace else _copy_with(model, new)
        for name, tensor in new.items():
            path, _, attribute = name.rpartition(".")
            setattr(served.get_submodule(path), attribute, tensor)
        flatten_recurrent_layers(served)

    decisions, standard = heavy_decisions(served, plan), Standard.of(plan.policy)
    standings = []
    for module in served.modules():
        own = decisions.get(module, [])
        runs_itself = any(
            isinstance(weight, PlannedWeight) and weight.use for weight in module.parameters(recurse=False)
        )
        steps = {} if runs_itself else steps_for(own)
        kind = _ServedLinear if runs_itself and type(module).forward is nn.Linear.forward else _Served
        standings.append(Standing(module, standard if module is served else standard.for_a_part(), not is_measured))
        is_attention = all(isinstance(key, str) and kind_of(key) is Kind.ATTENTION for key in steps)
        reads_a_cache = plan.policy.goal.is_timed and is_attention
        kind(module, steps, reads_a_cache, standings[-1])
    for standing in standings:
        standing.take_stamp()
    guard_weights([Places(served, slot) for slot in slots])
    guard_integers(served, names_of_integers.values())
    _NoCasts(served)
    guard_save_pretrained(served, has_integers=bool(names_of_integers))
    return served


def _digest_of(model: nn.Module, checkpoint: Checkpoint | None) -> str | None:
    """Gives the digest of the weights that will be served, or None if some are missing or are no plain parameters."""
    if checkpoint is not None:
        return checkpoint.digest(parameters_of(model))
    if any(weight.is_meta or type(weight) is not nn.Parameter for weight in model.parameters()):
        return None
    return parameters_digest(parameters_of(model), as_fp32=True)


def _check(model: nn.Module, plan: Plan, slots: list[Slot], may_be_rounded: bool) -> None:
    """Refuses a model that cannot be served.

    `may_be_rounded` allows low weights, which will be replaced or are the ones that the plan was measured on.
    """
    for path, module in model.named_modules():
        if _Served.is_on(module):
            raise CastplanError("The model already follows a plan. Apply the new one to the FP32 model.")
        if isinstance(module, torch.jit.ScriptModule):
            raise CastplanError(f"{path} is TorchScript, which apply cannot change. Use castplan.convert's module.")
    needed = {(KERNELS[op.kernel], op.precision) for op in plan.ops if keeps_own_weights(op) and not op.scheme}
    for slot in slots:
        weight = model.get_parameter(slot.names[0])
        for kernel, precision in needed if slot.is_packed and not weight.is_meta else ():
            if not kernel.supports((), precision, weight.device):
                raise CastplanError(
                    f"The plan packs weights for {kernel.needs}, and the model is on {weight.device}. {REPLAN}"
                )
        is_rounded = weight.dtype in LOW and weight.dtype != slot.dtype and not weight.is_meta
        if is_rounded and not may_be_rounded:
            raise CastplanError(
                f"{slot.names[0]} is already {weight.dtype}, but the plan needs it in {slot.dtype}. Load the model "
                "in FP32, or pass its checkpoint as weights=."
            )


def _from_model(model: nn.Module, slots: list[Slot], inplace: bool, is_measured: bool) -> dict[str, torch.Tensor]:
    new: dict[str, torch.Tensor] = {}
    for slot in slots:
        weight = model.get_parameter(slot.names[0])
        value = weight if inplace or weight.dtype != slot.dtype else weight.clone()
        new |= dict.fromkeys(slot.names, slot.converted(value, is_measured))
    if any(weight.dtype in LOW for weight in model.parameters()):  # Its plan was measured on an FP32 copy.
        widened = {buffer: buffer.float() for buffer in model.buffers() if buffer.dtype in LOW}
        named = model.named_buffers(remove_duplicate=False)
        new |= {name: widened[buffer] for name, buffer in named if buffer in widened}
    return new


def _from_checkpoint(
    model: nn.Module, slots: list[Slot], checkpoint: Checkpoint, is_measured: bool, others_read: Collection[str]
) -> dict[str, torch.Tensor]:
    saved = model.state_dict(keep_vars=True)

    def read(names: list[str], old: torch.Tensor) -> torch.Tensor:
        return checkpoint.read(names, old.shape).to("cpu" if old.is_meta else old.device)

    new: dict[str, torch.Tensor] = {}
    for slot in slots:
        value = read(slot.names, model.get_parameter(slot.names[0]))
        new |= dict.fromkeys(slot.names, slot.converted(value, is_measured))
    others = defaultdict(list)
    for name, tensor in _tensors_of(model).items():
        if name in others_read:
            continue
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


@stored_as("served forward")
class _Served(Override):
    """A served module's forward. Any module may be called first, as when `generate()` calls the encoder on its own."""

    reads_a_cache = False  # Whether its low ops have no weights, and were chosen for their speed on many rows.
    standing: Standing | None = None  # An old pickle has none.

    def __init__(self, module: nn.Module, steps: Steps, reads_a_cache: bool, standing: Standing) -> None:
        super().__init__(module)
        self.standing = standing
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
        if tracing.steps is None:
            keep_this_graph_in_fp32()
            if self.standing is not None and self.standing.is_due:
                check_before_graph(self, args, kwargs)
        outer, has_steps = (
            tracing.steps,
            self.mode is not None and not (self.reads_a_cache and _is_one_token(args, kwargs)),
        )
        tracing.steps = self.mode.steps[self.module] if self.mode and has_steps else {}
        if outer is None:
            args, kwargs = pytree.tree_map_only(torch.Tensor, widened, (args, kwargs))
        try:
            with (
                TracedMode() if has_steps else nullcontext(),
                traceable_autocast_off() if outer is None and autocast_is_on() else nullcontext(),
            ):
                return self.__wrapped__(*args, **kwargs)
        finally:
            tracing.steps = outer

    def _enter(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.standing is None or self.standing.is_sound():
            return self._serve(*args, **kwargs)
        self.check_first_call(args, kwargs)
        result = self._serve(*args, **kwargs)
        self.standing.ignore_own_changes()
        return result

    def check_first_call(self, args: Any, kwargs: dict[str, Any]) -> None:
        if self.standing is not None:
            untraced(self.standing.check)(self._in_fp32, self._serve, (args, kwargs))

    def _in_fp32(self, /, *args: Any, **kwargs: Any) -> Any:
        thread.is_reference = True
        try:
            with plans_suspended():
                return self._serve(*args, **kwargs)
        finally:
            thread.is_reference = False

    def _serve(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_floats(widened, (args, kwargs))
        was_serving, thread.is_serving = thread.is_serving, True
        try:
            with autocast_disabled(), fp32_while_serving:  # Either would lower the ops that the plan keeps in FP32.
                return self(*args, **kwargs)
        finally:
            thread.is_serving = was_serving


@stored_as("served linear")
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


def _is_one_token(args: Any, kwargs: dict[str, Any]) -> bool:
    """To attend from one token, casting the whole cache would cost more than low arithmetic saves."""
    first = args[0] if args else next(iter(kwargs.values()), None)
    return isinstance(first, torch.Tensor) and first.dim() == 3 and first.shape[1] == 1


@stored_as("served casting")
class _NoCasts(Override):
    """Refuses a cast of the whole model before any of its children has been changed."""

    method = "_apply"

    def __call__(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        refuse_casts(convert, next((weight.device for weight in self.module.parameters()), torch.device("cpu")))
        moved = self.__wrapped__(convert, recurse)
        flatten_recurrent_layers(self.module)
        return moved
