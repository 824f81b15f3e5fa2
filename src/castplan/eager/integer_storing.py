"""Puts integer weights into a served model, and keeps them so through saving, loading and moving."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from castplan._pickles import stored_as
from castplan.base.errors import CastplanError
from castplan.core.plan import Plan
from castplan.core.precisions import INTEGER_PRECISIONS
from castplan.eager.checkpoints import Checkpoint
from castplan.eager.fitting import tied_names
from castplan.eager.integers import NO_CHANGES, IntegerLayer, IntegerWeight
from castplan.models.overrides import MODULE_LOAD, Override
from castplan.process.devices import refuse_casts
from castplan.weights.encoder import Encoded, part_names

Parts = Callable[[str], torch.Tensor | None]  # It gives a stored tensor by its name.


def integer_names(model: nn.Module, plan: Plan) -> dict[str, list[str]]:
    """For each weight that the plan has in integers, all its names in the model."""
    return {
        name: [name, *(other for other in names if other not in plan.weights)]
        for names in tied_names(model.named_parameters(remove_duplicate=False))
        for name in names
        if plan.weights.get(name) in INTEGER_PRECISIONS
    }


def integer_weights(
    model: nn.Module, plan: Plan, encoded: Mapping[str, Encoded], checkpoint: Checkpoint | None
) -> dict[str, torch.Tensor]:
    """Gives the new integer weights by name. A tied one is listed under each of its names."""
    weights: dict[str, torch.Tensor] = {}
    for name, names in integer_names(model, plan).items():
        old, scheme = model.get_parameter(name), plan.weights[name]
        parts = encoded.get(name) if checkpoint is None else _read(checkpoint.find, names, scheme, old.shape)
        if parts is None:
            raise CastplanError(
                f"The plan has {name} as {scheme!r}, which is worked out from the FP32 weights and real inputs. Pass "
                "samples=, or as weights= the checkpoint of a model that was served under this plan."
            )
        device = torch.device("cpu") if old.is_meta else old.device
        weight = IntegerWeight(IntegerLayer(scheme, parts.to(device)), old.shape, device)
        weights |= dict.fromkeys(names, weight)
    return weights


def guard_integers(model: nn.Module, weights: Collection[list[str]]) -> None:
    """A tied weight is saved under the first of its names."""
    by_owner: dict[nn.Module, dict[str, bool]] = defaultdict(dict)
    for names in weights:
        for name in names:
            path, _, attribute = name.rpartition(".")
            by_owner[model.get_submodule(path)].setdefault(attribute, name == names[0])
    for owner, own in by_owner.items():
        for guard in (_Saving, _Loading, _Moving):
            guard(owner, own)


def _read(parts: Parts, names: Collection[str], scheme: str, shape: torch.Size) -> Encoded | None:
    for name in names:
        stored, scales, *others = map(parts, part_names(name, scheme))
        if stored is not None:
            encoded = Encoded(stored, scales, *others)  # type: ignore[arg-type]
            if not encoded.fits(shape, INTEGER_PRECISIONS[scheme]):
                raise CastplanError(f"The integers of {name} are incomplete, or for another shape. Save them again.")
            return encoded
    return None


class _Guard(Override):
    """The method that it overrides runs while the integer weights are out of the module."""

    def __init__(self, module: nn.Module, own: Mapping[str, bool]) -> None:
        """`own` has the name of each integer weight, with whether this is the module that saves it."""
        super().__init__(module)
        self.own = own

    def _without_them(self, *args: Any) -> Any:
        weights = {name: getattr(self.module, name) for name in self.own}
        try:
            for name in weights:
                setattr(self.module, name, None)
            return self.__wrapped__(*args)
        finally:
            for name, weight in weights.items():
                setattr(self.module, name, weight)

    def _saved_here(self) -> dict[str, Any]:
        return {name: getattr(self.module, name) for name, is_first in self.own.items() if is_first}


@stored_as("served integer saving")
class _Saving(_Guard):
    method = "_save_to_state_dict"

    def __call__(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._without_them(state, prefix, keep_vars)
        for name, weight in self._saved_here().items():
            parts = zip(part_names(prefix + name, weight.layer.scheme), weight.layer.encoded(), strict=True)
            state.update({key: part.clone() for key, part in parts if part is not None})  # Layers may share a gain.


@stored_as("served integer loading")
class _Loading(_Guard):
    method = MODULE_LOAD

    def __call__(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        if given := [prefix + name for name in self.own if prefix + name in state]:
            raise CastplanError(f"{given[0]} is stored as integers, so floats cannot be loaded into it. {NO_CHANGES}")
        state = dict(state)
        for name, weight in self._saved_here().items():
            encoded = _read(lambda key: state.pop(key, None), [prefix + name], weight.layer.scheme, weight.shape)
            if encoded is None:
                missing.append(part_names(prefix + name, weight.layer.scheme)[0])
            else:
                weight.layer.put(encoded.to(weight.device, copy=True))
        self._without_them(state, prefix, metadata, strict, missing, *rest)


@stored_as("served integer moving")
class _Moving(_Guard):
    method = "_apply"

    def __call__(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        device = refuse_casts(convert, getattr(self.module, next(iter(self.own))).device)
        result = self._without_them(convert, recurse)
        for name in self.own:
            if (weight := getattr(self.module, name)).device != device:
                weight.layer.put(weight.layer.encoded().to(device))  # Those that are tied to it share its layer.
                setattr(self.module, name, IntegerWeight(weight.layer, weight.shape, device))
        return result
