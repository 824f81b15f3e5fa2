"""Decides how a served model stores each weight, and keeps it so through loads and moves."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from castplan._pickles import stored_as
from castplan.base.errors import CastplanError, figure
from castplan.contracts.pins import pinned_modules
from castplan.contracts.terms import LOW
from castplan.core.edits import keeps_own_weights
from castplan.core.plan import Decision, Plan
from castplan.core.precisions import FP32, INTEGER_PRECISIONS
from castplan.core.rules import Kind
from castplan.eager.fitting import tied_names
from castplan.eager.remainders import remainder_of
from castplan.eager.weights import PlannedWeight, Use, as_stored, value_of
from castplan.models.calls import plain_path
from castplan.models.overrides import MODULE_LOAD, Override
from castplan.ops.aten import kind_of
from castplan.process.devices import refuse_casts


@stored_as("served slot")
@dataclass(eq=False)
class Slot:
    """One weight of the model, under all its names."""

    names: list[str]
    dtype: torch.dtype = torch.float32
    scale: float = 1.0
    is_packed: bool = False  # Whether a kernel for the CPU keeps a rounded copy of it.
    use: Use | None = None
    planned_as: str = ""  # The name by which the plan's ops read it.

    def converted(self, value: torch.Tensor, is_measured: bool = False) -> nn.Parameter:
        """The parameter that stores this value of the weight. It may share the value's memory.

        Unless the plan was measured on this value, the parameter also keeps what is needed to check it.
        """
        value = value_of(value).detach()
        scaled = value if self.scale == 1 else value.float() * self.scale
        stored = scaled.to(self.dtype)
        if stored is not value and not value.is_meta and stored.isinf().sum() != value.isinf().sum():
            raise CastplanError(
                f"{self.names[0]} reaches {figure(value[value.isfinite()].abs().max().item())}, too much for the "
                f"plan's {self.dtype}. These are not the weights that the plan was made for: convert the model again."
            )
        is_rounded = stored.dtype in LOW and stored is not scaled and not value.is_meta
        return self.holding(stored, remainder_of(scaled, stored) if is_rounded and not is_measured else None)

    def holding(self, stored: torch.Tensor, remainder: torch.Tensor | None) -> nn.Parameter:
        if self.dtype not in LOW and not self.is_packed:
            return nn.Parameter(stored, requires_grad=False)
        return PlannedWeight(stored, self.scale, self.use, remainder, self.planned_as)


def slots_for(model: nn.Module, plan: Plan, decisions: Mapping[nn.Module, list[Decision]]) -> list[Slot]:
    """`decisions` has each module's heavy ops."""
    slots = list(_planned_slots(model, plan))
    by_name = {plain_path(name): slot for slot in slots for name in slot.names}
    matrices = {name for name, slot in by_name.items() if model.get_parameter(slot.names[0]).dim() > 1}
    readers = defaultdict(list)
    for op in plan.ops:
        for name in () if op.scheme else by_name.keys() & op.reads:
            by_name[name].planned_as = name
            readers[by_name[name]].append(op)
    paths = {module: f"{path}.".lstrip(".") for path, module in model.named_modules()}
    pinned = tuple(paths[module] for module in pinned_modules(model))
    for slot in slots:
        if any(name.startswith(pinned) for name in slot.names):
            slot.dtype = torch.float32
        elif ops := readers[slot]:
            is_sole = all(matrices.intersection(op.reads) == {slot.planned_as} for op in ops)
            _store_for(ops, slot, slot.planned_as in matrices, is_sole)
            if is_sole and plan.policy.goal.has_kernels:
                slot.use = _use_of(model, slot, decisions)
    return slots


def _store_for(readers: list[Decision], slot: Slot, is_matrix: bool, is_sole: bool) -> None:
    """Sets what the dtype in `Plan.weights` leaves open. `is_sole` says that these ops read no other matrix."""
    first = readers[0]
    is_alike = len({(op.key.name, op.kernel, op.scales) for op in readers}) == 1
    serves_one_way = is_sole and is_alike and len(slot.names) == 1
    if is_matrix and (rounding := next(filter(keeps_own_weights, readers), None)):
        slot.is_packed = True
        # Packing a bfloat16 table that is tied to this layer would round the layer's weights twice.
        is_rounded = serves_one_way or slot.dtype in LOW
        slot.dtype = getattr(torch, rounding.precision.weights) if is_rounded else torch.float32
    if not all(op.lowered for op in readers):  # An op may have been edited by hand, after `Plan.weights` was made.
        slot.dtype = torch.float32
    elif any(op.rescaled for op in readers):
        is_scaled = serves_one_way and _takes_weight_second(first.key.name)
        slot.dtype, slot.scale = (getattr(torch, first.dtype), first.scales[1]) if is_scaled else (torch.float32, 1.0)


def _use_of(model: nn.Module, slot: Slot, decisions: Mapping[nn.Module, list[Decision]]) -> Use | None:
    """A weight has a `Use` if all its owners are tables, or linear layers with no other op that are planned alike."""
    owners = [model.get_submodule(name.rpartition(".")[0]) for name in slot.names]
    ops = [op for owner in owners for op in decisions.get(owner, ())]
    if len({(op.precision, op.kernel) for op in ops}) != 1 or not all(slot.planned_as in op.reads for op in ops):
        return None
    if not all(op.key.name in ("aten::linear", "aten::addmm") and op.lowered and not op.rescaled for op in ops):
        return None
    if not (slot.is_packed if keeps_own_weights(ops[0]) else slot.dtype == getattr(torch, ops[0].dtype)):
        return None
    return Use(ops[0].kernel, getattr(torch, ops[0].dtype), any(isinstance(owner, nn.Embedding) for owner in owners))


def _planned_slots(model: nn.Module, plan: Plan) -> Iterator[Slot]:
    """A plan lists a tied weight once. A blank transformers model may tie two that its checkpoint keeps apart."""
    weights = model.named_parameters(remove_duplicate=False)
    for names in tied_names((name, weight) for name, weight in weights if weight.dtype in (torch.float32, *LOW)):
        first, *apart = [name for name in names if name in plan.weights] or names[:1]
        for own in ([name for name in names if name not in apart], *([name] for name in apart)):
            dtype = plan.weights.get(first if first in own else own[0], FP32)
            if dtype not in INTEGER_PRECISIONS:
                yield Slot(own, getattr(torch, dtype))


def _takes_weight_second(op: str) -> bool:
    return op in ("aten::linear", "aten::addmm") or kind_of(op) is Kind.CONVOLUTION


@stored_as("served places")
class Places:
    """Where a slot's weight is registered. Replacing it everywhere at once keeps tied weights tied."""

    def __init__(self, model: nn.Module, slot: Slot) -> None:
        self.slot = slot
        self.owners = [(model.get_submodule(path), name) for path, _, name in (n.rpartition(".") for n in slot.names)]

    def get(self) -> nn.Parameter:
        return getattr(*self.owners[0])

    def put(self, weight: nn.Parameter) -> None:
        for owner, name in self.owners:
            setattr(owner, name, weight)


def guard_weights(places: list[Places]) -> None:
    by_owner: dict[nn.Module, dict[str, Places]] = defaultdict(dict)
    for of_one_weight in places:
        for owner, name in of_one_weight.owners:
            by_owner[owner][name] = of_one_weight
    for owner, own in by_owner.items():
        for guard in (_Loading, _Saving, _Moving):
            guard(owner, own)


class _Guard(Override):
    def __init__(self, module: nn.Module, own: dict[str, Places]) -> None:
        super().__init__(module)
        self.own = own


@stored_as("served saving")
class _Saving(_Guard):
    """A state dict holds unscaled weights, so no checkpoint can be scaled twice, and any model can load it."""

    method = "_save_to_state_dict"

    def __call__(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        with as_stored():
            self.__wrapped__(state, prefix, keep_vars)
        for name, places in self.own.items():
            if places.slot.scale != 1:
                value = value_of(getattr(self.module, name))
                low = value.to(places.slot.dtype)
                state[prefix + name] = low if value.is_meta or torch.equal(low.float(), value) else value


@stored_as("served loading")
class _Loading(_Guard):
    method = MODULE_LOAD

    def __call__(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        state = dict(state)
        for name, places in self.own.items():
            value, current = state.get(prefix + name), getattr(self.module, name)
            if isinstance(value, torch.Tensor) and value.shape == current.shape:
                weight = places.slot.converted(value)
                if current.is_meta or metadata.get("assign_to_params_buffers"):
                    places.put(weight)
                elif isinstance(current, PlannedWeight) and isinstance(weight, PlannedWeight):
                    current.lost_digits = weight.lost_digits
                state[prefix + name] = weight
        with as_stored():
            self.__wrapped__(state, prefix, metadata, *rest)


@stored_as("served moving")
class _Moving(_Guard):
    """`.to()`, `.cuda()` and `.half()` all arrive here."""

    method = "_apply"

    def __call__(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        device = next(iter(self.own.values())).get().device
        moved = refuse_casts(convert, device)
        if moved.type not in ("cpu", "meta") and any(places.slot.is_packed for places in self.own.values()):
            raise CastplanError(f"This plan packs weights for the CPU, so the model cannot move to {moved}. {REPLAN}")
        remainders = {name: getattr(places.get(), "lost_digits", None) for name, places in self.own.items()}
        with as_stored():
            result = self.__wrapped__(convert, recurse)
        for weight in (places.get() for places in self.own.values()):
            if isinstance(weight, PlannedWeight) and weight.plain is not None:
                weight.plain = weight.stored()  # A new layout is new memory.
        if moved != device:  # torch may have made plain, untied parameters.
            for name, places in self.own.items():
                with as_stored():
                    places.put(places.slot.holding(getattr(self.module, name).data, remainders[name]))
        return result


REPLAN = 'Convert the FP32 model on that device, or use target="generic".'
