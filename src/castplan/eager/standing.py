"""Knows whether a served module still has weights on which its plan has been measured or checked."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from castplan._pickles import stored_as
from castplan.base.errors import CastplanError, ToleranceError
from castplan.eager._compat import registries, without_modes
from castplan.eager.first_calls import Standard, has_values, rehearse
from castplan.eager.weights import PlannedWeight
from castplan.models.overrides import MODULE_LOAD, Override, overrides_of
from castplan.models.sharding import is_sharded
from castplan.process._compat import version_of

_ONE_AT_A_TIME = threading.RLock()
Registries = tuple[list[dict[str, Any]], list[dict[str, Any]]]  # The modules' parameters, and their children.
Stamp = tuple[list[int], list[int]]


@stored_as("served standing")
class Standing(Override):
    """Notices changes to one served module's weights, and to those of the adapters that are put inside it."""

    method = MODULE_LOAD

    def __init__(self, module: nn.Module, standard: Standard, is_due: bool) -> None:
        super().__init__(module)
        self.standard = standard
        self.is_due = is_due  # Whether the next call must be checked against FP32.
        self.failure: str | None = None  # It is repeated until the weights change, since other inputs may hide it.
        self._stamp: Stamp | None = None
        self._known: tuple[Registries, Stamp] | None = None  # It covers all submodules, as of the last check.

    def __call__(self, *args: Any) -> None:
        self.is_due, self.failure, self._known = True, None, None
        self.__wrapped__(*args)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other addresses and counts its writes anew, so it takes its stamp from its own members."""
        self._notice_changes()
        return vars(self) | {"_stamp": _members(self._own_registries()), "_known": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _stamp=_stamp_of(*state["_stamp"]))

    def take_stamp(self) -> None:
        self._stamp = _stamp_of(*_members(self._own_registries()))

    def is_sound(self) -> bool:
        """Every call from outside asks, so this is one comparison of two lists."""
        return (known := self._known) is not None and _stamp_of(*_members(known[0])) == known[1]

    def check(self, in_fp32: Callable[..., Any], as_planned: Callable[..., Any], call: Any) -> None:
        with _ONE_AT_A_TIME:
            modules = list(self.module.modules())
            if any(map(is_sharded, modules)):
                raise CastplanError(
                    "FSDP cannot shard a model from castplan.apply, whose weights are stored as its plan says. Shard "
                    "the FP32 model, with no param_dtype in the policy, and run it under castplan.autocast."
                )
            inside = [standing for module in modules for standing in _standings_of(module)]
            for standing in inside:
                standing._notice_changes()
            if any(standing.is_due for standing in inside):
                if not has_values(*call) or any(weight.is_meta for weight in self.module.parameters()):
                    return
                self._judge(inside, in_fp32, as_planned, call)
            for standing in inside:
                standing.is_due = False
                standing.take_stamp()
            for weight in self.module.parameters():
                if isinstance(weight, PlannedWeight):
                    weight.lost_digits = None
            all_registries = _registries_in(modules)
            self._known = all_registries, _stamp_of(*_members(all_registries))

    def ignore_own_changes(self) -> None:
        """A forward that writes to its own weights would otherwise be checked on every call."""
        if self._known is not None and not self.is_sound():
            self._known = ([], []), ([], [])

    def _judge(self, inside: Sequence["Standing"], in_fp32: Any, as_planned: Any, call: Any) -> None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            raise CastplanError(
                "These are not the weights that the plan was measured on, and a tracer cannot check them against "
                "FP32. Call the served model once on real inputs first."
            )
        if not all(standing.failure for standing in inside):
            failure = self.standard.failure(*rehearse(self.module, (in_fp32, as_planned), call))
            for standing in inside:
                standing.failure = failure
                standing.take_stamp()
        if self.failure:
            raise ToleranceError(self.failure)

    def _notice_changes(self) -> None:
        before = self._stamp
        self.take_stamp()
        if self._stamp != before:
            self.is_due, self.failure = True, None

    def _own_registries(self) -> Registries:
        modules = [self.module]
        for module in modules:
            modules += [child for child in module.children() if not Standing.is_on(child) and child not in modules]
        return _registries_in(modules)


def _standings_of(module: nn.Module) -> Iterator[Standing]:
    return (override for override in overrides_of(module, MODULE_LOAD) if isinstance(override, Standing))


def _registries_in(modules: Iterable[nn.Module]) -> Registries:
    weights, children = zip(*map(registries, modules), strict=True)
    return list(filter(None, weights)), list(filter(None, children))


def _members(of: Registries) -> tuple[list[torch.Tensor], list[nn.Module]]:
    weights = [weight for registry in of[0] for weight in registry.values() if weight is not None]
    return weights, [child for registry in of[1] for child in registry.values()]


def _stamp_of(weights: Sequence[torch.Tensor], children: Sequence[nn.Module]) -> Stamp:
    """A stamp changes when a weight is written or replaced, or a layer is replaced."""
    with without_modes():
        return [*map(id, weights), *map(id, children)], list(map(version_of, weights))
