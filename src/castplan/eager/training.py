"""`autocast`: a plan over FP32 master weights."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from castplan.base.errors import CastplanError
from castplan.base.files import PathLike
from castplan.contracts.regions import is_inside_region
from castplan.contracts.terms import LOW
from castplan.eager.fitting import fitted, parameters_of
from castplan.eager.steps import PlanMode, heavy_decisions, steps_for
from castplan.planning.plan import Plan
from castplan.planning.precisions import FP32
from castplan.torchlib._compat import autocast_disabled, version_of, wrap_checkpointed_functions
from castplan.torchlib.calls import run_as, running_modules, unwrapped
from castplan.torchlib.python_model import parameters_digest

_WARNED = "warned"


class _Thread(threading.local):
    modes: tuple[PlanMode, ...] = ()


_thread = _Thread()
# For each model and digest of weights: the state in which the weights last matched, or _WARNED.
_checked: weakref.WeakKeyDictionary[nn.Module, dict[str, object]] = weakref.WeakKeyDictionary()


@contextmanager
def autocast(model: nn.Module, plan: Plan | PathLike) -> Iterator[None]:
    """Run the model's heavy ops as the plan says, in this thread, while its weights stay FP32.

    Use it where `torch.autocast` would go: around the forward pass and the loss. The model is not changed.

    Args:
        model: The model that the plan was made for, in any mode, bare or wrapped for distributed training.
        plan: A `Plan` or its path.
    """
    model = unwrapped(model) if isinstance(model, nn.Module) else model
    plan = fitted(plan, model, "castplan.autocast")
    parameters = parameters_of(model)
    if sum(weight.numel() * (1 if weight.dtype in LOW else -1) for weight in parameters.values()) > 0:
        raise CastplanError(
            "castplan.autocast needs FP32 master weights, and this model's are low. Pass the FP32 model; one that "
            "came from castplan.apply follows its plan already."
        )
    _warn_of_other_weights(model, parameters, plan)

    decisions = heavy_decisions(model, plan)
    # Gradients would need scales of their own, and kernels over low weights alone have none. Such ops stay FP32.
    steps = {
        module: {
            name: step
            for name, step in steps_for(decisions.get(module, ())).items()
            if step.dtype in LOW and step.scales == (1, 1)
        }
        for module in model.modules()
    }
    low_weights = {weight for name, weight in parameters.items() if plan.weights.get(name, FP32) != FP32}
    with _checkpoints.carrying(), _under(PlanMode(steps, low_weights)):
        yield


@contextmanager
def _under(mode: PlanMode) -> Iterator[None]:
    outer, _thread.modes = _thread.modes, (*_thread.modes, mode)
    try:
        with autocast_disabled(), mode:  # torch's own would lower the ops that the plan keeps in FP32.
            yield
    finally:
        _thread.modes = outer


class _Checkpoints:
    """A checkpointed function runs again during backward, outside the block and perhaps in another thread.

    torch restores its own autocast there, and has no hook for anyone else's.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @contextmanager
    def carrying(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._undo = wrap_checkpointed_functions(_carried)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo()


_checkpoints = _Checkpoints()


def _carried(function: Callable[..., Any]) -> Callable[..., Any]:
    modes, module = _thread.modes, next(running_modules(), None)
    if not modes or is_inside_region():
        return function

    def under_plan(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(_checkpoints.carrying())
            for mode in modes:  # Entering one twice is harmless, because the inner one settles each op.
                stack.enter_context(_under(mode))
            return run_as(module, function, args, kwargs)

    return under_plan


def _warn_of_other_weights(model: nn.Module, parameters: dict[str, nn.Parameter], plan: Plan) -> None:
    checked, digest = _checked.setdefault(model, {}), plan.fingerprints.weights
    is_sharded = any(type(weight.data) is not torch.Tensor for weight in parameters.values())
    if checked.get(digest) is _WARNED or is_sharded:
        return
    state = [(weight.data_ptr(), version_of(weight)) for weight in parameters.values()]
    if checked.get(digest) == state or parameters_digest(parameters) == digest:
        checked[digest] = state
        return
    checked[digest] = _WARNED
    warnings.warn(
        "The model's weights are not those that the plan was measured on. That is normal in training, but their "
        "ranges can drift: check now and then with castplan.convert(model.eval(), samples, plan=plan).",
        stacklevel=4,
    )
